"""One module per runtime, each with an `Engine(name, model, threads)` that times itself."""
