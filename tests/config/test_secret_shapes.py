"""What is taken for a secret, what is not, and how text is cleaned of one."""

import json
import subprocess

import pytest

from containerrun.config.schema import Run
from containerrun.config.words import shell_words
from containerrun.errors import Error
from containerrun.plan.secrets import Lifter, read_secrets
from containerrun.secrets import hiding, shapes
from containerrun.secrets.references import Secrets, revealed

KEY = "q7Zk3vR9xT2mB8nW5cY1"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(hiding, "_everywhere", set())
    monkeypatch.setattr(hiding, "_in_quotes", set())


@pytest.mark.parametrize(
    "line",
    [
        "t --api-key KEY --lr 1",
        "t --api-key=KEY",
        "t --api-key \\\n  KEY",
        "t --hub_token 'KEY'",
        't --password "KEY"',
        "t --key KEY",
        "t --model-key KEY",
        "SSHPASS=KEY t",
        "DB_PW=KEY t",
        "TOKEN_FOR_HUB=KEY t",
        "t --gitea-token KEY",
        "t +wandb.api_key=KEY",
        't "wandb.apiKey=KEY" "b"',
        "export HF_TOKEN=KEY; t",
        "# don't\nAWS_SECRET_ACCESS_KEY='KEY' t",
        "MY_TOKEN=${MY_TOKEN:-KEY} t",
        "wandb login --relogin KEY",
        "huggingface-cli login --token KEY",
        "curl -H 'Authorization: Bearer KEY' x",
        "curl -s -u me:KEY x",
        "curl https://hooks.slack.com/services/KEY",
        "t postgres://me:KEY@db/runs",
        "git clone https://KEY@example.invalid/x",
        "t 'https://example.invalid/x?sv=1&sig=KEY&b=2'",
        "t --url=https://example.invalid/x?token=KEY",
        """t --config '{"api_key": "KEY"}'""",
        "t --token ${env.T or 'KEY'}",
    ],
)
@pytest.mark.parametrize("key", ["shell", "command"])
def test_a_secret_is_lifted_and_put_back(key, line):
    table, values = {key: line.replace("KEY", KEY).replace(f"ACCESS_{KEY}", "ACCESS_KEY")}, {}
    stored = Lifter(values).table(table)
    assert list(values.values()) == [KEY] and KEY not in stored[key]
    assert revealed(stored, values) == table
    assert Lifter({}).table(stored) == stored


@pytest.mark.parametrize(
    "line",
    [
        "t --max_tokens 4096 --max-new-tokens=256 --tokenizer gpt2-medium --tokens_per_step 524288",
        "t --eos_token '</s>' --pad_token=endoftext1 --instance_token sks --placeholder_token '<cat-toy>'",
        "t --key loss --key val_top1_acc --sort-key model.layers.0.weight text_key=content --token 50256",
        "t --use_auth_token train.py --hub_token none --token-file t.txt --credentials ~/gcp.json --no-token data",
        "TOKENIZERS_PARALLELISM=false MAX_TOKEN=2048 EOS_TOKEN=end PWD=x FORWARD_PASS=1 REWARD_KEY=score t",
        "MODEL_KEY=llama-7b ANSWER_KEY=Answer DROP_TOKEN=1e-4 t --secret 0.25 --token wordpiece --trigger-token cf2024",
        "t --auth none token_dropout=0.1 secret_ratio=0.1 --password-length 8",
        'HF_TOKEN=$(cat t) t --api-key "$API_KEY" https://me:$PASSWORD@example.invalid',
        "t docker://img:1@sha256:abc git+https://example.invalid/a@v1 ssh://git@example.invalid:22/a",
        "grep 'HF_TOKEN=' .env | cut -d'=' -f2",
    ],
)
def test_what_only_looks_like_one_stays(line):
    assert Lifter({}).table({"shell": line}) == {"shell": line}
    assert "$" in line or Lifter({}).words("ARGS", line.split()) == line.split()


def test_what_stands_in_a_secrets_place_is_one():
    table = {
        "command": "t --api-key ${k} ${n}",
        "params": {"k": "open sesame", "n": "a"},
        "env": {"A_TOKEN": "${env.T}"},
    }
    lifter = Lifter({})
    lifter.look_at(table)
    assert lifter.table(table) == table | {"params": {"k": "%secret.params.k%", "n": "a"}}
    assert lifter.override("k=other", table["params"]) == "k=%secret.set.k%"
    assert lifter.override('env={B_TOKEN="b", N=1}', ()) == 'env={"B_TOKEN" = "%secret.set.env.B_TOKEN%", "N" = 1}'
    assert lifter.environment({"T": "hush", "U": "loud"}) == {"T": "%secret.T%", "U": "loud"}


def test_a_shell_puts_any_text_back():
    words, values = ["--password", "a'b\" $(x) ${y} \\ *\n", "--password=other", "", "it's"], {}
    line = shell_words(Lifter(values).words("ARGS", words))
    printed = subprocess.run(["/bin/sh", "-c", f"printf '%s\\0' {line}"], env=values, capture_output=True, text=True)
    assert printed.stdout.split("\0")[:-1] == words
    assert subprocess.run(["/bin/sh", "-c", f": {line}"], env={}, capture_output=True).returncode


@pytest.mark.parametrize(
    ("value", "line", "kept"),
    [
        ("hf_abc", "bad token xhf_abcx", "bad token x[secret]x"),
        ("p@ss/w", "https://me:p%40ss%2Fw@host", "https://me:[secret]@host"),
        ("one\\two", r"KeyError: 'one\\two'", "KeyError: '[secret]'"),
        ("caf\udce9-1", r"cannot encode 'caf\udce9-1' or b'caf\xe9-1'", "cannot encode '[secret]' or b'[secret]'"),
        ("first line\nsecond line", "bad key: first line", "bad key: [secret]"),
        ("k" * 60, f"'{'k' * 50}...' is no duration", "'[secret]' is no duration"),
        ("1", "1 of 312", "[secret] of 312"),
        ("", "ftp://me:unknown@host", "ftp://me:[secret]@host"),
    ],
)
def test_secrets_are_taken_out_of_a_quotation(value, line, kept):
    hiding.hide(value)
    assert hiding.clean(line, quoted=True) == kept


def test_an_ordinary_value_spoils_no_json_of_ours():
    for value in ("1", "true", "failed", "123456", "/store/team", KEY * 2):
        hiding.hide(value)
    ours = {"state": "failed", "loss": 0.123456, "rank": 1, "promoted": True, "run_dir": "/store/team/a"}
    assert json.loads(hiding.clean(json.dumps(ours | {"cut": KEY + "q7"}))) == ours | {"cut": "[secret]"}
    assert KEY not in f"{Secrets(A=KEY)} {[Secrets(A=KEY)]}"


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("${STORE}/hf", "/lab/hf"),
        ('"${STORE}/${OUTER}"', "/lab/out"),
        ("${NEVER_SET:-${STORE}}/a", "/lab/a"),
        ("'${STORE}/hf'", "${STORE}/hf"),
        ("pa$$w0rd$STORE${", "pa$$w0rd$STORE${"),
        (r"'a\\b\n'", r"a\\b\n"),
        ("${STORE:?needed}", "/lab"),
        ("${NEVER_SET:?needed}", None),
        ("${NEVER_SET}", None),
    ],
)
def test_an_env_file_expands_references(tmp_path, monkeypatch, typed, value):
    monkeypatch.setenv("OUTER", "out")
    (tmp_path / "site.env").write_text(f"STORE=/lab\nA={typed}\n")
    config = Run(env_file=str(tmp_path / "site.env"))
    if value:
        assert read_secrets(config)["A"] == value
    else:
        with pytest.raises(Error, match="line 2: NEVER_SET is not set"):
            read_secrets(config)


@pytest.mark.parametrize(
    "token",
    [
        *(start + KEY * 2 for start in ("gsk_", "xai-", "r8_", "nvapi-", "sk-or-v1-")),
        f"eyJ{KEY}.eyJ{KEY}.{KEY}",
        "eyJhcGlfYWRkcmVzcy" + KEY * 3 + "==",
        "0f3a" * 10,
    ],
)
def test_a_secret_under_a_name_that_does_not_tell(token, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0f3a" * 10)
    shapes._in_environment.cache_clear()
    others = ["--revision", "7c1e" * 10, "--name", "xai-attribution-baseline-resnet50-imagenet-v2"]
    words = Lifter({}).words("ARGS", ["--wb", token, f"logger={token}", *others])
    shapes._in_environment.cache_clear()
    assert token not in " ".join(words) and words[3:] == others


@pytest.mark.parametrize(
    "name", ["llama_r8_alpha16_LoRA_TinyStoriesV2_lr2e-4", "xai-GradCAM-EfficientNetB0-CoCo-seed1"]
)
def test_an_experiments_name_is_no_token(project, name):
    project.add_run("job", command=f"echo --output_dir out/{name}")
    assert f"--output_dir out/{name}" in project.ok("plan", "job").stdout
