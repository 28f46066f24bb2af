"""Makes accumulated or distributed batches give the loss of one large batch."""
