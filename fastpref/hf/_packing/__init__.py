"""Batches with no padding and no repeated prefix. From the top down:

logprobs, states, budget    what other packages call, with batch and collate for lists of token ids
plan                        a batch's forward passes, from its rows and the tree of their common prefixes
sharing, trial, agreement   whether a model can run a tree, found by trying it
layouts                     a pass's inputs and overrides: the attention interface, mixers, embeddings, buckets
attention                   attention over the tree, cut into segments for PyTorch's kernels
"""
