"""One small file for each training stage."""
