"""What [`Trainer`] needs to continue a run as if it had never stopped."""
