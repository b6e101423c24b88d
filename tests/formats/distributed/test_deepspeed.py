"""DeepSpeed's checkpoints, against the model that was saved."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

import streamconv
from streamconv.errors import DataError, MismatchError, ReadOptionError, SourceError
from streamconv.formats.discovery.run_table import RunError
from tests.support.numpy_models import bare_tokenizer
from tests.support.outputs import assert_same_bits, load, tensors
from tests.support.plain import document, refusal, write
from tests.support.servers import FileServer
from tests.support.sources import hf_model
from tests.support.zero import TAG, edit, model_file, name_as_ulysses, optimizer_file, save_zero

HEAD = "lm_head.weight"
FROZEN = "model.layers.0.mlp.up_proj.weight"


def llama(tied=True):
    model = hf_model("llama", tie_word_embeddings=tied)
    model.get_parameter(FROZEN).requires_grad = False
    return model


class Odd(torch.nn.Module):
    """Parameters that are smaller than the number of ranks, of no axes and of three; a tie; and buffers."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv1d(3, 5, 7), torch.nn.BatchNorm1d(5)
        self.gain, self.pair = torch.nn.Parameter(torch.randn(())), torch.nn.Parameter(torch.randn(2))
        self.frozen = torch.nn.Parameter(torch.randn(3, 11).bfloat16().float(), requires_grad=False)
        self.again = self.conv
        self.register_buffer("one", torch.randn(1))


def converted(source="run", **options):
    streamconv.convert(source, "out", overwrite=True, **options)
    return tensors()


def untied(state):
    return {name: tensor for name, tensor in state.items() if name != HEAD}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_model_comes_in_the_dtype_that_it_was_trained_in(stage, dtype):
    live = save_zero(llama(), stage, dtype=dtype)
    assert_same_bits(converted(), untied(live))
    assert document("out/config.json")["dtype"] == str(dtype).removeprefix("torch.")


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_come_with_frozen_ones_widened_and_a_config_that_says_so(stage, dtype):
    model = llama()
    live = save_zero(model, stage, dtype=dtype)
    expected = dict(model.state_dict()) | {FROZEN: live[FROZEN].float()}
    assert_same_bits(converted(master_weights=True), untied(expected))
    config = document("out/config.json")
    assert config["dtype"] == config["torch_dtype"] == "float32"
    assert torch.equal(load().lm_head.weight, model.lm_head.weight)
    streamconv.verify("run", "out", master_weights=True)


def test_the_config_of_each_part_says_float32_too():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = transformers.LlamaConfig(vocab_size=16, dtype="bfloat16", **sizes)
    vision = transformers.CLIPVisionConfig(image_size=8, patch_size=4, dtype="bfloat16", **sizes)
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=15)
    save_zero(transformers.LlavaForConditionalGeneration(config).float(), 3)
    converted(master_weights=True)
    written = document("out/config.json")
    assert {part["dtype"] for part in (written, written["text_config"], written["vision_config"])} == {"float32"}


@pytest.mark.parametrize(("stage", "gap"), [(1, 0), (2, 3), (3, 0)])
@pytest.mark.parametrize(("world", "groups"), [(1, 1), (2, 6), (5, 2), (12, 3)])
def test_cuts_that_ignore_rows_and_parameters(stage, gap, world, groups, tiny_tiles):
    tiny_tiles(64, 32)
    model = Odd()
    live = save_zero(model, stage, world, groups=groups, gap=gap)
    assert_same_bits(converted(), live)
    assert_same_bits(converted(master_weights=True), model.state_dict())


def test_a_cast_and_another_layout_start_from_stage_3s_masters():
    model = hf_model("llama", tie_word_embeddings=True)
    save_zero(model, 3)
    assert_same_bits(converted(dtype="float16"), {name: t.half() for name, t in untied(model.state_dict()).items()})
    model.bfloat16().save_pretrained("hf")
    streamconv.convert("hf", "expected", to="meta")
    assert_same_bits(converted(to="meta"), tensors("expected"))


def test_load_into():
    live, fresh = save_zero(Odd(), 3), Odd().bfloat16()
    streamconv.load_into(fresh, "run")
    assert all(torch.equal(parameter, live[name]) for name, parameter in fresh.named_parameters())


@pytest.mark.parametrize("stage", [2, 3])
def test_any_file_or_folder_names_the_whole_model_with_its_config_and_tokenizer(stage, monkeypatch):
    live = save_zero(llama(), stage)
    bare_tokenizer("run/tokenizer.json")
    Path("best").symlink_to(TAG)
    with refusal(SourceError, "run/latest"):
        converted("run/latest")
    for source in (TAG, f"{TAG}/", "best", optimizer_file(2), model_file(1 if stage == 3 else None)):
        assert_same_bits(converted(source), untied(live))
        assert Path("out/config.json").exists() and Path("out/tokenizer.json").exists()
    out = Path("here").absolute()
    monkeypatch.chdir(TAG)
    streamconv.convert(".", out)
    assert (out / "config.json").exists()


def test_lightnings_prefixes_and_checkpointing_wrappers_go():
    model = llama()
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained("configs")
    wrapper = torch.nn.ModuleDict({"_forward_module": torch.nn.ModuleDict({"model": model})})
    tag = Path("last.ckpt/checkpoint")
    live = save_zero(wrapper, 3, tag=tag)

    def as_named_parameters_has_them(saved):
        for n, group in enumerate(saved["param_shapes"]):
            saved["param_shapes"][n] = {
                k.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): v for k, v in group.items()
            }

    for rank in range(3):
        edit(model_file(rank, tag), as_named_parameters_has_them)
    expected = untied({name.removeprefix("_forward_module.model."): tensor for name, tensor in live.items()})
    assert_same_bits(converted("last.ckpt", config="configs/config.json"), expected)


def test_adams_moments_are_never_read(monkeypatch):
    from streamconv.storage.local import LocalFile

    save_zero(Odd(), 3)
    path, moments = optimizer_file(1), torch.randn(1 << 20)
    edit(path, lambda saved: saved["optimizer_state_dict"]["optimizer_state_dict"]["state"][0].update(exp_avg=moments))
    read, read_into = [], LocalFile.read_into
    monkeypatch.setattr(LocalFile, "read_into", lambda *args: read.append(len(args[2])) or read_into(*args))
    converted(no_mmap=True)
    streamconv.verify("run", "out", no_mmap=True)
    assert 0 < sum(read) < moments.nbytes / 4


def test_stages_1_and_2_need_their_ranks_only_for_masters():
    live = save_zero(llama(), 2)
    optimizer_file(1).unlink()
    assert_same_bits(converted(), untied(live))
    with refusal(RunError, "missing", "bf16_zero_pp_rank_1"):
        converted(master_weights=True)


def test_a_buffer_that_the_class_lacks_is_refused():
    model = llama()
    model.model.register_buffer("tokens_seen", torch.tensor(5))
    model.model.layers[1].register_buffer("calls", torch.ones(1))
    live = save_zero(model, 3)
    with refusal(MismatchError, "unexpected", "--drop model.tokens_seen", "--drop 'model.layers.*.calls'"):
        converted()
    weights = {name: tensor for name, tensor in untied(live).items() if name.endswith("weight")}
    assert_same_bits(converted(drop=["model.tokens_seen", "model.layers.*.calls"]), weights)
    model.model.layers[0].mlp.register_buffer("expert_bias", torch.randn(4))
    save_zero(model, 3)
    with refusal(MismatchError, "unexpected", "expert_bias"):
        converted()


def test_a_parameter_without_a_placeholder_takes_the_runs_dtype():
    live = save_zero(Odd(), 3, dtype=torch.float16)
    edit(model_file(0), lambda saved: saved["module"].pop("pair"))
    for path in TAG.iterdir():
        edit(path, lambda saved: saved["ds_config"].update(fp16={"enabled": True}))
    assert_same_bits(converted(), live)


@pytest.mark.parametrize("step", [6, 8])
def test_optimizer_files_that_are_all_of_another_step(step):
    live = save_zero(llama(), 3)
    for rank in range(3):
        change_state(rank, optimizer_state_dict={"state": {0: {"step": step}}})
    with refusal(RunError, step, 7, "--ignore-key global_steps"):
        converted()
    assert_same_bits(converted(ignore_key="global_steps"), untied(live))
    for rank in range(3):  # a step that overflowed, or the one with which old versions began
        edit(
            model_file(rank), lambda saved: saved.update({"skipped_steps": 1} if step == 6 else {"ds_version": "0.9.5"})
        )
    assert_same_bits(converted(), untied(live))


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("state", [{}, {"model.norm.weight": torch.empty(0)}])
def test_weights_that_were_not_gathered_give_way_to_the_ranks(name, state):
    live = save_zero(llama(), 3)
    (torch.save if name.endswith(".bin") else save_file)(state, f"run/{name}")
    assert_same_bits(converted(), untied(live))


def test_over_http_where_no_folder_can_be_listed():
    live = save_zero(llama(), 3)
    with FileServer(".") as server:
        for source in (TAG, optimizer_file(1)):
            assert_same_bits(converted(f"{server.url}/{source}"), untied(live))
            assert Path("out/config.json").exists()


def from_another_save(paths, stage=3, **changes):
    other = Path("other/global_step7")
    save_zero(llama(), stage, tag=other, **changes)
    for path in paths:
        shutil.copy(other / path.name, path)


def change_state(rank, **changes):
    edit(optimizer_file(rank), lambda saved: saved["optimizer_state_dict"].update(changes))


def change_model(stage_3=True, **changes):
    edit(model_file(0 if stage_3 else None), lambda saved: saved.update(changes))


def swap_ranks():
    os.rename(optimizer_file(1), "spare")
    os.rename(optimizer_file(2), optimizer_file(1))
    os.rename("spare", optimizer_file(2))


def other_clipping(rank):
    edit(optimizer_file(rank), lambda saved: saved["ds_config"].update(gradient_clipping=0.5))


def nvme():
    zero = {"stage": 3, "offload_optimizer": {"device": "nvme"}}
    edit(optimizer_file(0), lambda saved: saved["ds_config"].update(zero_optimization=zero))
    change_state(0, fp32_flat_groups=[torch.empty(0)] * 2)


def only_a_model_file():
    for path in set(TAG.iterdir()) - {model_file(0)}:
        path.unlink()


DAMAGE = {  # by the names that the error must have
    ("missing", "bf16_zero_pp_rank_2"): lambda: optimizer_file(2).unlink(),
    ("missing", "bf16_zero_pp_rank_0"): lambda: optimizer_file(0).unlink(),
    ("missing", "rank_1_mp_rank_00_model_states"): lambda: model_file(1).unlink(),
    ("missing", "rank_0_mp_rank_00_model_states"): lambda: model_file(0).unlink(),
    ("stage 3", "placeholders"): only_a_model_file,
    ("3 ranks", "bf16_zero_pp_rank_3"): lambda: from_another_save([optimizer_file(3)], world=4),
    ("rank_1", "partition_count", "4"): lambda: from_another_save([optimizer_file(1)], world=4),
    ("bf16_zero_pp_rank_1", "step", "6", "7"): lambda: from_another_save([optimizer_file(1)], step=6),
    ("rank_2", "global_steps", "6", "7"): lambda: from_another_save([model_file(2)], step=6),
    ("rank_1", "gradient_clipping", "0.5"): lambda: other_clipping(1),
    ("rank_0", "gradient_clipping", "0.5", "model_states"): lambda: [other_clipping(rank) for rank in range(3)],
    ("bf16_zero_pp_rank_1", "groups", "3", "2"): lambda: from_another_save([optimizer_file(1)], groups=3),
    ("rank_1_mp_rank_00_model_states", "v_proj", "k_proj"): lambda: from_another_save([model_file(1)], groups=3),
    ("bf16_zero_pp_rank_1", "5", "6,256"): lambda: change_state(1, fp32_flat_groups=[torch.ones(5)] * 2),
    ("bf16_zero_pp_rank_1", "bf16_zero_pp_rank_2"): swap_ranks,
    ("rank_0_mp_rank_00_model_states", "rank_1_mp_rank_00_model_states"): lambda: shutil.copy(
        model_file(1), model_file(0)
    ),
    ("optim_states.pt", "bf16_"): lambda: shutil.copy(optimizer_file(0), optimizer_file(0, prefix="")),
    ("stage 3", "mp_rank_00_model_states.pt"): lambda: from_another_save([model_file()], stage=2),
    ("truncated",): lambda: os.truncate(optimizer_file(1), 3000),
    ("pipeline", "layer_01"): lambda: write(TAG / "layer_01-model_states.pt", b""),
    ("pipeline",): lambda: change_model(module=None),
    ("tensor-parallel", "mp_rank_01"): lambda: write(TAG / "zero_pp_rank_0_mp_rank_01_model_states.pt", b""),
    ("mp_world_size", "2"): lambda: change_model(mp_world_size=2),
    ("MoE", "layer_0_expert_1"): lambda: write(TAG / "layer_0_expert_1_mp_rank_00_model_states.pt", b""),
    ("MoE",): lambda: change_model(num_experts=[4]),
    ("AutoEP",): lambda: change_state(0, ds_zero_partition_groups=[{"sub_group": 0}]),
    ("universal",): lambda: write(TAG / "zero/model.norm.weight/fp32.pt", b""),
    ("NVMe",): lambda: (TAG / "offloaded_tensors").mkdir(),
    ("NVMe", "optim_states.pt"): nvme,
}


@pytest.mark.parametrize("names", DAMAGE, ids=" ".join)
def test_what_cannot_be_joined_is_refused_by_name(names):
    save_zero(llama(), 3)
    DAMAGE[names]()
    with refusal(RunError, *names):
        converted()
    assert not Path("out").exists()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_masters_of_another_run_do_not_round_to_the_weights(dtype):
    save_zero(llama(), 2, dtype=dtype)
    stranger = optimizer_file(1, prefix="bf16_" if dtype == torch.bfloat16 else "")
    edit(stranger, lambda saved: saved["optimizer_state_dict"]["single_partition_of_fp32_groups"][1][9].add_(0.5))
    with refusal(DataError, "mp_rank_00_model_states.pt", "master weight", "rank_1"):
        converted(master_weights=True)


def test_masters_that_are_not_there():
    save_zero(llama(), 0)
    with refusal(RunError, "stage 0", "--master-weights"):
        converted(master_weights=True)
    live = save_zero(llama(), 0, dtype=torch.float32)
    assert_same_bits(converted(master_weights=True), untied(live))


def test_16_bit_masters_are_the_model_but_no_float32():
    live = save_zero(llama(), 3)
    for rank in range(3):
        flats = torch.load(optimizer_file(rank))["optimizer_state_dict"]["fp32_flat_groups"]
        change_state(rank, fp32_flat_groups=[flat.bfloat16() for flat in flats])
    assert_same_bits(converted(), untied(live))
    with refusal(RunError, "master weights", "bfloat16"):
        converted(master_weights=True)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_excluded_frozen_weights_are_named(stage):
    save_zero(llama(), stage, exclude_frozen=True)
    with refusal(MismatchError, "missing", "up_proj", "exclude_frozen_parameters"):
        converted()


def test_excluded_frozen_weights_of_a_class_that_cannot_be_checked():
    save_zero(llama(), 3, exclude_frozen=True)
    unknown = {"model_type": "mine", "architectures": ["Mine"]}
    with refusal(ReadOptionError, "Mine", "--ignore-key exclude_frozen_parameters"):
        converted(config=unknown)
    assert "model.norm.weight" in converted(config=unknown, ignore_key="exclude_frozen_parameters")


def test_an_excluded_embedding_takes_its_tied_head_along():
    model = llama()
    model.lm_head.weight.requires_grad = False
    save_zero(model, 3, exclude_frozen=True)
    with refusal(MismatchError, "missing", "embed_tokens", "exclude_frozen_parameters"):
        converted()


def test_adapters_alone_are_refused():
    layer = torch.nn.ModuleDict({name: torch.nn.Linear(4, 4) for name in ("base_layer", "lora_A", "lora_B")})
    layer.base_layer.requires_grad_(False)
    save_zero(torch.nn.ModuleDict({"q_proj": layer}), 3, exclude_frozen=True)
    with refusal(RunError, "LoRA", "frozen"):
        converted()
    assert len(converted(from_="none")) == 4
    shutil.rmtree("run")
    live = save_zero(torch.nn.ModuleDict({"q_proj": layer}), 1)
    assert_same_bits(converted(), live)


def test_a_placeholder_that_nothing_fills_is_refused():
    save_zero(Odd(), 3)
    for rank in range(3):  # as before DeepSpeed saved frozen weights
        edit(model_file(rank), lambda saved: [saved.pop(f"frozen_param_{what}") for what in ("shapes", "fragments")])
    with refusal(MismatchError, "unreadable", "frozen", "placeholder"):
        converted()


def test_frozen_weights_that_were_saved_quantized_are_refused():
    save_zero(Odd(), 3)
    for rank in range(3):
        edit(model_file(rank), lambda saved: saved["frozen_param_fragments"].update(frozen=torch.ones(11).char()))
    with refusal(MismatchError, "unreadable", "frozen", "quantized"):
        converted()


def test_a_file_of_a_universal_checkpoint_is_no_model():
    Path("universal/zero/w").mkdir(parents=True)
    torch.save({"param": torch.ones(3, 3)}, "universal/zero/w/fp32.pt")
    for source in ("universal", "universal/zero/w/fp32.pt"):
        with refusal(SourceError, "universal checkpoint"):
            converted(source)


@pytest.mark.parametrize(("stage", "world", "size"), [(3, 4, 2), (3, 3, 3), (2, 4, 2)])
def test_the_ranks_of_ulysses_are_one_model(stage, world, size):
    model = llama()
    live = save_zero(model, stage, world)
    name_as_ulysses(size)
    trained = {name: parameter.detach() for name, parameter in model.named_parameters() if name != FROZEN}
    with FileServer("run") as server:
        for source in ("run", max(TAG.iterdir()), f"{server.url}/{TAG.name}/"):
            assert_same_bits(converted(source), untied(live))
            assert_same_bits(converted(source, master_weights=True), trained | {FROZEN: live[FROZEN].float()})


@pytest.mark.parametrize(
    ("names", "damage"),
    [
        (["mp_world_size", "2"], lambda: edit(model_file(0), lambda saved: saved.update(mp_world_size=2))),
        (["mp_world_size", "Ulysses"], lambda: edit(model_file(0), lambda saved: saved.pop("mp_world_size"))),
        (["missing", "rank_3_mp_rank_01"], lambda: (TAG / "bf16_zero_pp_rank_3_mp_rank_01_optim_states.pt").unlink()),
        (["4 ranks", "rank_1_mp_rank_00"], lambda: shutil.copy(optimizer_file(0), optimizer_file(1))),
    ],
)
def test_names_like_those_of_ulysses_are_not_enough(names, damage):
    save_zero(llama(), 3, world=4)
    name_as_ulysses(2)
    damage()
    with refusal(RunError, *names):
        converted()
