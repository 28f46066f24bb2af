"""What [`Trainer`] needs to continue a run as if it had never stopped. For its data, `progress` is the way in."""
