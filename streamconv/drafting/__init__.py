"""Draft a layout for a checkpoint in unknown names.

    tensors --kinds--> TensorKinds --pairing--> Pairing --first_draft--> Proposal --settle--> Proposal --guesses--> TOML

Whatever neither a shape, a name, a config nor a run of the model decides is marked in the text as a guess.
"""
