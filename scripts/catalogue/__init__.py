"""Builds, prints and compares the catalogue, which records the tensors of each of transformers' model classes.

With it, streamconv checks weights against a config without importing transformers. It also has each class's ties,
renamings and fusions, the default of each config key, and the modules that transformers and diffusers keep in float32.
The data file is streamconv/hf/catalogue/catalogue.zip, and `python -m scripts.catalogue --help` lists the commands.

Each class is built on the meta device under some dozens of configs: its defaults, a change to each key that
construction reads, and pairs and mixtures of those changes. From these the generator learns which keys decide that a
tensor exists, and a formula for each axis and layer count. A rule that any build contradicts is dropped, and that point
is left unchecked. Renamings, fusions, ties and float32 lists are read from the built class. If a class's defaults build
nothing, or lack something that its published models have, give it a row in probe_configs.py.

A key's default is the value that the config class declares. Where that is null and the class fills in a value that
shapes depend on, the catalogue has that constant or the key that it follows, as T5's `num_decoder_layers` follows
`num_layers`.

The catalogue has 1,761 of the 1,791 classes of transformers 5.27.1. The others need natten or detectron2, or build
nothing from their defaults. Among them are LayoutLMv2, DiNAT and Qwen3-Omni. timm's backbones are not checked.
"""
