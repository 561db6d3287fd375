"""One module per runtime, with an `Engine(name, model, threads, **options)` that times itself."""
