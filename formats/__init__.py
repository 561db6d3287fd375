"""What each weight format is, its codec, and the ops that read it."""
