"""What scripts written for release 4 and earlier call, in terms of today's library."""
