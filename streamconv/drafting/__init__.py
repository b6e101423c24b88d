"""Draft a layout for a checkpoint in unknown names.

    tensors --kinds--> TensorKinds --pairing--> Pairing --settings--> Proposal --settle--> Proposal --text--> TOML

Only `settle` reads values. Whatever neither a shape, a name nor a run of the model decides is marked in the text.
"""
