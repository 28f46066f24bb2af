"""What resuming has to infer about other people's code, and the private parts of libraries that it relies on."""
