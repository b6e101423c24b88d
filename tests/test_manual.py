"""The manual's examples work as they are printed, and its links resolve.

Each section of a page runs from top to bottom in an empty folder, which gets a tiny input for each name in `INPUTS`
that the section uses. A command must exit with 0, unless its comment says "exits with N".
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner

import streamconv
from streamconv.cli.commands import streamconv as command_line
from tests.support import megatron_runs, multimodal, sources, titan
from tests.support.adapters import adapt
from tests.support.distributed import save_dcp
from tests.support.gguf_files import VOCAB, save_tokenizer, saved_model
from tests.support.models import LinearGpt2, nanogpt_state
from tests.support.plain import write
from tests.support.sampling import save_reference
from tests.support.zero import save_zero

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The examples of these pages are tested with the code that they describe, or are the benchmarks.
TESTED_ELSEWHERE = {"architecture.md", "benchmarks.md", "layouts.md"}
MANUAL = [page for page in PAGES if page.name not in TESTED_ELSEWHERE]

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
LABEL = re.compile(r"^([A-Z][a-z]+) {2,}\S", re.MULTILINE)  # of a line in a summary
NEEDS_A_NETWORK = re.compile(r"://|--push-to-hub|--ray")

INPUTS = {"run", "model", "base", "tuned", "adapter", "quantized", "gemma-3", "gpt2", "gpt2.bin", "my-model.pt"}
INPUTS |= {"megatron-run", "outputs", "deepspeed-run", "fsdp-checkpoint", "last.ckpt"}
INPUTS |= {"config.json", "tokenizer.json", "held-out.txt", "reference.pt"}
OWN_NAMES = {"model.": "", "embed_tokens": "embed", "layers": "blocks", "self_attn": "attn", "_proj": ""}
OWN_NAMES |= {"input_layernorm": "norm1", "post_attention_layernorm": "norm2", "lm_head": "head"}


class OwnModel(torch.nn.Module):
    """A Llama as the manual imagines a user's: it has `blocks`, and returns logits."""

    def __init__(self, llama):
        super().__init__()
        self.llama, self.blocks = llama, llama.model.layers

    def forward(self, ids):
        return self.llama(ids).logits


def save_llamas():
    for step in (1000, 2000, 3000):
        llama = saved_model("llama", f"run/checkpoint-{step}", num_hidden_layers=4)
        write(f"run/checkpoint-{step}/trainer_state.json", {"global_step": step})
    for folder, step in (("model", 3000), ("base", 3000), ("tuned", 2000)):
        shutil.copytree(f"run/checkpoint-{step}", folder, ignore=shutil.ignore_patterns("trainer_state.json"))
    shutil.copy("model/tokenizer.json", ".")
    adapt(llama, target_modules=["q_proj", "v_proj"])
    save_reference(llama, llama.model.layers, torch.randint(VOCAB, (1, 16)))
    streamconv.convert("model", "quantized", quantize="fp8-block")

    state, own = llama.state_dict(), re.compile("|".join(map(re.escape, OWN_NAMES)))
    torch.save({own.sub(lambda part: OWN_NAMES[part[0]], name): t for name, t in state.items()}, "my-model.pt")
    torch.save({"state_dict": {f"model.{name}": t for name, t in state.items()}, "epoch": 1}, "last.ckpt")
    save_dcp("fsdp-checkpoint/pytorch_model_fsdp_0", {"model": state}, ranks=2)
    save_zero(llama, stage=3, tag=Path("deepspeed-run/global_step7"))
    Path("deepspeed-run/config.json").unlink()


def save_other_models():
    megatron_runs.train(run="megatron-run", padded_vocab_size=VOCAB, **megatron_runs.FROM_A_FILE)
    flavor = titan.Model("0.4", "llama")
    titan.save_titan(flavor.state, "outputs/checkpoint")
    write("config.json", flavor.hf_config())

    sources.llmc_gpt2("gpt2.bin", nanogpt_state(MyGPT()))
    streamconv.convert("gpt2.bin", "gpt2", tokenizer="none")
    save_tokenizer("gpt2")

    config = transformers.Gemma3Config(text_config=dict(multimodal.TEXT), vision_config=dict(multimodal.VISION))
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("gemma-3")


class MyGPT(LinearGpt2):
    def __init__(self):
        super().__init__(vocab=VOCAB, positions=64)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        torch.manual_seed(0)
        save_llamas()
        save_other_models()
        write("held-out.txt", "The cat sat on the mat, and then it went out. " * 3)
    return folder


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def anchor(heading):
    """The anchor that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


def sections():
    """Each section that has examples, as the language and the text of each of them."""
    for page in MANUAL:
        by_heading, heading = {}, ""
        for found in re.finditer(f"{FENCE.pattern}|^#+ ([^\n]*)", page.read_text("utf-8"), FENCE.flags):
            if found[3]:
                heading = found[3]
            else:
                by_heading.setdefault(heading, []).append(found.group(1, 2))
        for heading, examples in by_heading.items():
            yield pytest.param(examples, id=f"{page.name}#{anchor(heading)}")


def commands(language, text):
    """Each streamconv command in a shell example, with the output that the example shows for it."""
    text = text.replace("\\\n", " ")
    if language == "console":
        pairs = [each.partition("\n")[::2] for each in re.split(r"^\$ ", text, flags=re.MULTILINE)]
    else:
        pairs = [(line, "") for line in text.splitlines()]
    return [(line, shown) for line, shown in pairs if line.startswith("streamconv ")]


def parse(arguments):
    """Have the real command line parse the arguments, without running the command."""
    command_line.commands[arguments[0]].make_context(arguments[0], arguments[1:])


def run(line, shown):
    arguments, redirected = shlex.split(line, comments=True)[1:], None
    if arguments[-2:-1] == [">"]:
        *arguments, _, redirected = arguments
    if NEEDS_A_NETWORK.search(line):
        parse(arguments)
        return
    result = CliRunner().invoke(command_line, arguments, catch_exceptions=False)
    stated = re.search(r"# exits with (\d)", line)
    assert result.exit_code == (int(stated[1]) if stated else 0), f"{line}\n{result.output}"
    assert set(LABEL.findall(shown)) <= set(LABEL.findall(result.stdout)), f"{line}\n{result.output}"
    if redirected:
        write(redirected, result.stdout)


def provide(names, inputs):
    for name in names:
        (shutil.copytree if (inputs / name).is_dir() else shutil.copy)(inputs / name, name)


@pytest.mark.parametrize("examples", list(sections()))
def test_the_examples_of_a_section_work(examples, inputs, offline):
    text = "\n".join(text for _, text in examples)
    provide(INPUTS & set(re.findall(r"""(?<=[\s"])[\w.-]+""", text)), inputs)
    if "gpt2.bin" in text:  # a real one gets its tokenizer from the hub
        shutil.copy(inputs / "tokenizer.json", ".")
    for language, text in examples:
        assert language in ("sh", "console", "python")
        if language == "python":
            llama = transformers.AutoModelForCausalLM.from_pretrained(inputs / "model")
            exec(text, {"model": OwnModel(llama), "vocab_size": VOCAB, "MyGPT": MyGPT})
        else:
            for line, shown in commands(language, text):
                run(line, shown)


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_commands_within_sentences_are_understood_and_none_is_indented(page):
    text = prose(page)
    for line in re.findall(r"`streamconv (\w+ [^`]+)`", text):
        parse(shlex.split(line))
    assert not re.findall(r"^ {4,}(?:\$ )?streamconv .*", text, re.MULTILINE), "only fenced examples are run"


def test_every_option_is_in_the_manual():
    text = "".join(page.read_text("utf-8") for page in MANUAL)
    options = {flag for each in command_line.commands.values() for option in each.params for flag in option.opts}
    options = {flag for flag in options if flag.startswith("--") and not flag.startswith("--b-")}
    assert len(options) > 30
    assert options - set(re.findall(r"--[a-z-]+", text)) == set()


def test_the_demo_runs_the_commands_that_the_readme_shows():
    session = next(text for language, text in FENCE.findall(PAGES[0].read_text("utf-8")) if language == "console")
    shown = [line for line, _ in commands("console", session)]
    demo = re.findall(r"^show (streamconv .*)", (ROOT / "scripts/demo").read_text("utf-8"), re.MULTILINE)
    assert [line.replace("$model", "gpt2.bin").replace("$tokens", "12") for line in demo] == shown


def is_broken(folder, link):
    path, _, fragment = link.partition("#")
    target = folder / path
    return not target.exists() or (bool(fragment) and fragment not in map(anchor, HEADING.findall(prose(target))))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if is_broken(page.parent, page.name + link if link[0] == "#" else link)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*)\)", prose(PAGES[0]), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


def test_pages_that_the_source_names_exist():
    folders = [ROOT / name for name in ("streamconv", "scripts", "bench", "tests", ".github")]
    files = [ROOT / "pyproject.toml", *(file for folder in folders for file in folder.rglob("*") if file.is_file())]
    named = {
        (file.relative_to(ROOT).as_posix(), link)
        for file in files
        if file.suffix not in (".pyc", ".zip")
        for link in re.findall(r"\bdocs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("utf-8", errors="replace"))
    }
    assert named
    assert sorted((file, link) for file, link in named if is_broken(ROOT, link)) == []
