"""The largest logit and the entropy of each query, for attention that never stores its logits."""
