"""The schedules, and the backends that they drive. Nothing here knows of autograd.

Notation: N tokens in the batch, of which n take part; a head of V × H; K ids a token; e for exponentials of logits.
"""
