"""`fxlathe serve`: HTTP in, the scheduler's jobs out. docs/serving.md describes the API."""
