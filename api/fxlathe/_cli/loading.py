from fxlathe.checkpoints.opening import load_model, load_tokenizer, locate

__all__ = ["load_model", "load_tokenizer", "locate"]
