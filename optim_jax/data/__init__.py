"""From files to labelled texts and word vectors. Nothing here imports JAX."""
