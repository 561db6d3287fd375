"""The forward step of a causal language model: traced once, stored, and run on a KV cache."""
