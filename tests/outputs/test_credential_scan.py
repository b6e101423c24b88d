"""What counts as a credential in text, and that a stream finds it wherever it is. Every credential here is made up."""

import random

import numpy as np
import pytest
from safetensors.numpy import save

from streamconv.core.files import File
from streamconv.outputs import credential_scan
from streamconv.support.credentials import Rigor, find_credentials, masked

HUB = "hf_" + "Ab1" * 11 + "Z"
HEX = "0f1e2d3c4b" * 4
JWT = ".".join(["ey" + "JhbGciOiJub25lIn0", "ey" + "JtYWRlIjoidXAifQ", "c2lnbmF0dXJl"])
PEM = "-----BEGIN " + "PRIVATE KEY-----"

SHAPES = [
    HUB,
    f"glued{HUB}",
    f'"one line\\n{HUB[:-5]}"',
    f"\x1b[32m{HUB[:-5]}\x1b[0m",
    "gh" + "p_" + "a1" * 18,
    "sk-" + "proj-" + "a1_" * 10,
    "AK" + "IA" + "A2" * 8,
    f"wandb login {HEX}",
    f"id: {JWT}",
    f"{PEM}\nTWFkZVVw\n",
    "postgres://ann:" + "ma/de@db/x",
]
TEXT = [
    f"api_key: {HEX}",
    "  password: correcthorse  # ours",
    "PGPASSWORD=correcthorse\n",
    f"$env:WANDB_API_KEY = '{HEX}'",
    f'os.environ["WANDB_API_KEY"] = "{HEX}"',
    f'wandb.login(key="{HEX}")',
    'api_key: str = "madeup123"',
    'connect(password="correct horse")',
    '"source": ["\\napiKey = \\"madeup123\\"\\n"]',
    "train --lr 1 --hub-token madeup123 --x",
    f'["--token", "{HEX}"]',
    "curl -H 'Authorization: Basic bWFkZTp1cA=='",
    f"ENV WANDB_API_KEY {HEX}",
    f'os.getenv("COMET_API_KEY", "{HEX}")',
    f'parser.add_argument("--api_key", type=str, default="{HEX}")',
    "private_key: |\n    madeup123\n",
    "https://example.org/x?sv=1&sig=madeup",
]
SETTINGS = ["password: two words", "api_key   = madeup", "token: madeup", "password: 123456", f"  key: {HEX[:32]}"]
HARMLESS = [
    f"hf_{'x' * 34}",
    "hf_" + "YourOwnAccessTokenGoesRightHere",
    f"verifyToken: {JWT}",
    f'"verifyToken": "{JWT}{HUB}"',  # a signature may spell anything
    f"task-{HEX}",
    f"{PEM}\n...\n",
    'login(token=os.environ["HF_TOKEN"])',
    "password: null",
    "password: ''",
    "secrets:\n  count: 2",
    "api_key: <your key>",
    "api_key: YOUR_API_KEY",
    "HF_TOKEN=$HF_TOKEN run --token ${TOKEN}",
    "Authorization: Bearer $TOKEN",
    "hub_token: <HUB_TOKEN>",
    "bot_token: '<|bot|>'",
    "eos_token: endoftext",
    "tokens: 4096 | token: 17",
    "private_key: ~/.ssh/id_ed25519",
    "api_key: Optional[str] = None",
    '"cls.token" = "model.embed_tokens.weight"',
    "cls.token: float32 [8]",
    "Not carried over, as credentials: kaggle.json",
    "http://localhost:8000/org/model@main and hf://gpt2@main and ssh://git@host/x",
    "https://example.org/x?revision=2",
    "https://git@example.org/x.git and https://example.org/file?resourcekey=0-a1b2c3d4e5f6g7h8",
    "docker://ubuntu:jammy@sha256:0f1e",
    "see https://example.org:\\nann@example.org or [x](https://example.org):ann@example.org",
]
CODE = [
    "api_key = key",
    "self.password = password1",
    "api_key: SecretStr",
    "hf_token = args.hf_token",
    "token = vocabulary",
    'token = "beginning"',
    'Client(api_key="not-needed", session_key="session_id")',
    "api_key = settings2",
    "password: The password to use.",
    'OpenAI(api_key="EMPTY")',
    "serve --api-key token-abc123",
    '"secret": "hidden", "password": 92061',
    "mysql://user:password@host/db",
    "https://example.org/badge.svg?token=A1B2C3D4E5",
]


@pytest.mark.parametrize(
    ("texts", "least"),
    [(SHAPES, Rigor.SHAPES), (TEXT, Rigor.TEXT), (SETTINGS, Rigor.SETTINGS)],
    ids=["shapes", "text", "settings"],
)
def test_each_credential_counts_from_its_own_rigor_on(texts, least):
    for text in texts:
        assert [rigor for rigor in Rigor if any(find_credentials(text, rigor))] == list(Rigor)[least - 1 :], text


def test_placeholders_and_code_are_no_credentials():
    assert [text for text in HARMLESS if masked(text) != text] == []
    assert [text for text in CODE if masked(text, Rigor.TEXT) != text] == []


def test_all_of_a_long_value_is_masked():
    assert masked(f"a api_key={HEX * 9} b password='{'one two ' * 40}'") == "a api_key=<removed> b password='<removed>'"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_edge_of_a_block_changes_nothing(encoding, monkeypatch):
    monkeypatch.setattr(credential_scan, "BLOCK", 100)
    monkeypatch.setattr(credential_scan, "_CONTEXT", 90)
    for shift in range(200, 400):
        for text, line in [(HUB, shift + 1), (f"verifyToken: {JWT}", None), ("api_key: madeup123_here", None)]:
            content = ("\n" * shift + text + "\n" * 300).encode(encoding)
            assert credential_scan.line_of_a_credential(content, Rigor.SETTINGS) == line


class Counted(File):
    def __init__(self, data):
        self.data, self.size, self.label, self.reads = data, len(data), "counted", []

    def read_into(self, offset, buffer):
        buffer[:] = self.data[offset : offset + len(buffer)]
        self.reads.append(len(buffer))

    def check_unchanged(self):
        pass


def test_a_long_line_is_read_once_and_in_blocks():
    file = Counted(b"word " * credential_scan.BLOCK + HUB.encode())
    assert credential_scan.line_of_a_credential(file, Rigor.TEXT) == 1
    assert (sum(file.reads), max(file.reads)) == (file.size, credential_scan.BLOCK)


def test_text_is_known_by_a_few_samples_of_its_content():
    weights = np.random.default_rng(0).normal(size=(400, 1000)).astype(np.float32)
    with_a_long_header = Counted(save({f"layer.{n}": row for n, row in enumerate(weights)}))
    assert not credential_scan.is_text(with_a_long_header)
    assert sum(with_a_long_header.reads) < 20_000
    assert not credential_scan.is_text(bytes(100_000))
    assert credential_scan.is_text(bytes(100_000) + b"a log that was cut while it was open\n" * 9)
    assert credential_scan.is_text(random.Random(0).randbytes(5000) + b"\x1b[32mstep 1\r\n" * 2000)
