"""Runs the manual's shell lines and Python examples on a tiny model, and validates those that cannot run here."""

import contextlib
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import httpx
import pytest
import yaml
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import rlhf
from rlhf import cli
from tests.docs.routes import ELSEWHERE, lines_of, route, shell_examples
from tests.support.manual import MODEL, PAGES, SIZES, blocks, examples, file_name, page_id
from tests.support.runs import ROOT, finish, free_port, read_rows, start, write_rows
from tests.support.scoring import eventually
from tests.support.vllm_servers import GLOO, PROCESSED, PROGRAM, real_server

PLACEHOLDERS = {"RECIPE": "recipe.yaml", "RUN": "runs/quickstart", "FOLDER": "folder", "N": "2", "K": "0"}
SMALL = ["train.steps=2", "data.eval=train.jsonl", "eval.samples_per_prompt=1"]
# Python files that only define things. Every other example runs as a program.
CALLED_BY_A_RECIPE = ["weather.py", "checking.py", "guessing.py", "counter.py", "my_rewards.py", "steps.py"]
CALLED_BY_A_COMMAND = [
    "rewards.py",
    "best_of_group.py",
    "brevity.py",
    "my_constraints.py",
    "checker.py",
    "notes_reward.py",
]


def split(line):
    """Return the variables that `line` sets for its program, and its words with the placeholders filled in."""
    words = shlex.split(re.sub(r" (\[key=value \.\.\.\]|\.\.\.|&)$", "", line))
    count = next(at for at, word in enumerate(words) if not re.match(r"[A-Z_]+=", word))
    return dict(word.split("=", 1) for word in words[:count]), [PLACEHOLDERS.get(w, w) for w in words[count:]]


def run(words, **variables):
    status, output = finish(start(words, cwd=None, env=variables))
    assert status == 0, output[-4000:]
    return output


def made_by(target):
    """Return the command of a `make` target, without the steps that build its environment."""
    recipe = re.search(rf"^{target}:.*\n\t(.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    return recipe.removeprefix("$(BIN)/")


@contextlib.contextmanager
def serving(words):
    """Start a server on a free port, and yield its URL once it is healthy."""
    port = free_port()
    workers = ["--workers", "1"] if words[0] == "reward-server" else []
    process = start([*words, "--port", str(port), *workers], cwd=None)

    def is_up():
        assert process.poll() is None, process.stdout.read()
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=120).is_success

    try:
        eventually(is_up, 120)
        yield f"http://127.0.0.1:{port}"
    finally:
        process.send_signal(signal.SIGTERM)
        finish(process)


def test_every_shell_line_is_accounted_for():
    assert lines_of(None) == [], "give each a route in routes.py"
    for pattern, test in ELSEWHERE.items():
        path, name = test.split("::")
        assert f"def {name}(" in (ROOT / path).read_text()
        assert any(re.match(pattern, example.text) for example in shell_examples()), pattern


def runs_in_its_page(example):
    if example.kind == "python":
        return file_name(example.text) not in CALLED_BY_A_RECIPE + CALLED_BY_A_COMMAND
    return route(example) == "page"


@pytest.fixture(scope="module")
def finished():
    """Holds the quick start's run folder, so that it is trained once."""
    return {}


@pytest.mark.integration
@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("page", [p for p in PAGES if any(map(runs_in_its_page, examples(p)))], ids=page_id)
def test_page(page, desk, finished, chat_api, stack, monkeypatch):
    """Run a page's examples from top to bottom, as a reader who has run the quick start would."""
    if "quickstart" in finished:
        shutil.copytree(finished["quickstart"], desk / "runs/quickstart")
    else:
        assert cli.main(shlex.split(made_by("quickstart"))[1:]) == 0
        finished["quickstart"] = shutil.copytree(desk / "runs/quickstart", desk / "finished")
    names = {"__name__": "__main__"}
    for example in filter(runs_in_its_page, examples(page)):
        line = example.text
        if example.kind == "python":
            exec(compile(line, file_name(line) or page.name, "exec"), names)
        elif line in ("make quickstart", "rlhf train quickstart"):
            assert (desk / "runs/quickstart/model/config.json").exists()
        elif line.startswith("export "):
            name = line[7:].partition("=")[0]
            monkeypatch.setenv(name, run(["bash", "-ec", f"{line}; printf %s ${name}"]))
            assert os.environ[name]
        elif line.startswith("transformers serve "):
            model_url = stack.enter_context(serving(shlex.split(line.removesuffix(" --port 8000"))))
        elif line.startswith("curl "):
            reply = run(["bash", "-ec", line.replace("curl 127.0.0.1:8000", f"curl --silent {model_url}")])
            assert json.loads(reply)["choices"][0]["message"]["role"] == "assistant"
        elif line == "rlhf --version":
            assert run(line.split()).startswith("rlhf ")
        elif not re.match(r"(\w+=\S+ )*rlhf ", line):
            run(["bash", "-ec", line])
        else:
            line = re.sub(r"(?<=eval\.endpoint=)\S+", chat_api, line)
            line = re.sub(r"(?<=rewards\.0\.url=)\S+", lambda _: stack.enter_context(serving(["reward-server"])), line)
            assert set(re.findall(r"://([^:/]+)", line)) <= {"127.0.0.1"}, "start a server for this line"
            variables, words = split(line)
            if "rewards.0.url" in line:
                words += ["output_dir=runs/served", *SMALL]  # a finished run would ask the server nothing
            if "--memory" in words:
                words.append(f"model.name={MODEL}")  # a cluster recipe's own config is a download
            with mock.patch.dict(os.environ, variables):
                assert cli.main(words[1:]) == 0, line
    if page == ROOT / "README.md":
        assert len(read_rows(desk / "runs/capitals/metrics.jsonl")) == 8 and (desk / "report.html").exists()
    if page.name == "tutorial.md":
        assert len(read_rows(desk / "runs/notes-rl/metrics.jsonl")) == 8 and (desk / "notes.html").exists()


def score(url, verifier, **item):
    reply = httpx.post(f"{url}/v1/verifiers/{verifier}/score", json={"items": [item]}, trust_env=False, timeout=120)
    return reply.json()["results"][0]["reward"]


def short_lines(width):
    return {"instruction_id_list": ["layout:short_lines"], "kwargs": [{"width": width}]}


# By the verifiers that a line serves: items, and the reward that the manual promises for each.
PROMISED = {
    "math,code": [
        ("code", {"response": text, "reference": {"inputs": ["7"], "checker": "checker.py"}}, reward)
        for text, reward in (("print(3, 4)", 1), ("print(3, 5)", 0))
    ],
    "instructions": [("instructions", {"response": "abcd", "reference": short_lines(n)}, n == 4) for n in (3, 4)],
    "judge": [("judge", {"prompt": "Hello", "response": "Hi"}, 1)],
    "brevity=brevity.py:verify": [("brevity", {"response": "a " * n, "reference": "a"}, n == 30) for n in (30, 31)],
    "reward_model": [("reward_model", {"prompt": "w5", "response": "w6"}, mock.ANY)],
}


def server_lines():
    for line in lines_of("server"):
        if line.startswith("reward-server"):
            yield pytest.param(line, marks=pytest.mark.slow if "reward_model" in line else pytest.mark.integration)


@pytest.mark.parametrize("line", list(server_lines()))
def test_server(line, desk, chat_api):
    if "NAME_OR_FOLDER" in line:
        write_rows(desk / "pairs.jsonl", [{"prompt": "w5", "chosen": "w6", "rejected": "w7"}])
        settings = {"model": {"name": MODEL}, "algorithm": {"name": "reward_model"}, "data": {"train": "pairs.jsonl"}}
        line = line.replace("NAME_OR_FOLDER", str(rlhf.train(rlhf.load_recipe(settings)) / "model"))
    words = split(line.replace("=URL", f"={chat_api}"))[1]
    with serving(words) as url:
        for verifier, item, reward in PROMISED[words[words.index("--verifiers") + 1]]:
            item = json.loads(json.dumps(item).replace('"checker.py"', json.dumps((desk / "checker.py").read_text())))
            assert (given := score(url, verifier, **item)) == reward and given is not None
        if line.endswith("&"):
            [block] = [text for page in PAGES for text in blocks(page, "bash") if line in text]
            [request] = [text for text in lines_of("server") if text.startswith("curl")]
            reply = run(["bash", "-ec", request.replace("curl localhost:8000", f"curl --silent {url}")])
            assert f"# {reply}" in block


@pytest.mark.slow
@pytest.mark.parametrize("line", lines_of("ranks"))
def test_ranks(line, desk):
    variables, words = split(re.sub(r"--gpus \d+", "--gpus 2", line))
    if words[0] == "deepspeed":
        run([words[0], "--num_gpus", "2", f"--master_port={free_port()}", *words[1:]], **variables)
    else:
        run([*words, *SMALL, f"--master-port={free_port()}"], **variables)
    assert [path for path in desk.glob("runs/*/*") if path.name in ("metrics.jsonl", "eval.json")]


@pytest.fixture(scope="module")
def vllm_url(tiny, tmp_path_factory):
    with real_server(tiny(**SIZES), tmp_path_factory.mktemp("vllm") / "log", *GLOO, *PROCESSED) as server:
        yield server.url


@pytest.mark.slow
@pytest.mark.vllm
@pytest.mark.xdist_group("manual-vllm")
@pytest.mark.parametrize("line", sorted(lines_of("vllm"), key=lambda line: "rollout.urls=" in line))
def test_vllm(line, desk, request):
    if "rollout.urls=" in line:
        line = re.sub(r"rollout\.urls=\[.*?\]", f"rollout.urls=[{request.getfixturevalue('vllm_url')}]", line)
    else:
        line += f" rollout.vllm.program={PROGRAM}"
    variables, words = split(re.sub(r"--gpus \d+", f"--gpus 2 --master-port {free_port()}", line))
    words += SMALL
    if "--gpus" in words:
        run(words, **variables)
    else:
        assert cli.main(words[1:]) == 0
    if words[1] == "train":
        [log] = desk.glob("runs/*/metrics.jsonl")
        assert len(read_rows(log)) == 2
    else:
        assert list(desk.glob("runs/*/eval.json"))


# What makes each script small, and a part of what it prints at its end.
SCRIPTS = {
    "examples/pipeline/run.py": ("", "Held-out notes that meet the rule"),
    "examples/loops/grpo.py": ("train.steps=2", "The model is in"),
    "benchmarks/episodes.py": ("--episodes 16", "16 episodes"),
    "benchmarks/grpo_vs_dr_grpo.py": (f"comparison/laptop {' '.join(SMALL)} --seeds 1", "over seeds"),
    "benchmarks/large_data.py": ("100", "parquet:"),
    "benchmarks/large_step.py": ("--samples 32 --tokens 20", "on 2 ranks"),
    "benchmarks/many_episodes.py": ("--samples 16 --tokens 20", "64 samples"),
    "benchmarks/process_credit.py": ("--seeds 1 --lr 1e-3 --steps 1", "process: a mean of"),
    "benchmarks/prompt_sampling.py": ("--seeds 1 --lr 1e-4 --epochs 0.1", "useful groups per generated token"),
    "benchmarks/report_page.py": ("--steps 2 --tokens 8", "MB"),
}
IN_THIS_PROCESS = ("examples/pipeline/run.py", "examples/loops/grpo.py", "benchmarks/grpo_vs_dr_grpo.py")


def script_lines():
    """Return one line for each script. The flags of the others are validated."""
    lines = [made_by(line[5:]) if line.startswith("make ") else line for line in lines_of("script")]
    return {line.split()[1]: line for line in lines}


def test_every_script_has_a_small_size():
    assert script_lines().keys() == SCRIPTS.keys()


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_script(script, desk, tiny, monkeypatch, capsys):
    flags, expected = SCRIPTS[script]
    command = [str(ROOT / script), *split(script_lines()[script])[1][2:], *shlex.split(flags)]
    if script in IN_THIS_PROCESS:
        monkeypatch.setattr(sys, "argv", command)
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr(subprocess, "run", rlhf_in_this_process)
        runpy.run_path(command[0], run_name="__main__")
        assert expected in capsys.readouterr().out
    else:
        shutil.copytree(tiny(vocab_size=2048, max_position_embeddings=4096, **SIZES), desk / MODEL, dirs_exist_ok=True)
        byte_tokenizer(2048).save_pretrained(desk / MODEL)
        monkeypatch.delenv("LOCAL_RANK", raising=False)  # with it, TRL would look for other ranks
        assert expected in run([sys.executable, *command], DS_ACCELERATOR="cpu")


def rlhf_in_this_process(command, run=subprocess.run, **options):
    """Replace `subprocess.run`, so that a script's `rlhf` commands do not each import PyTorch."""
    names = [Path(word).name for word in map(str, command)]
    if "rlhf" not in names:
        return run(command, **options)
    assert cli.main([str(word) for word in command[names.index("rlhf") + 1 :]]) == 0
    return subprocess.CompletedProcess(command, 0)


def byte_tokenizer(size):
    """Build a tokenizer for the benchmarks, which write tool calls and draw token ids up to 2,000."""
    words = ["<|im_start|>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"w{index}" for index in range(len(words), size)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(words[:2])
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=words[1], pad_token=words[1], chat_template=template
    )


def validate_rlhf(words):
    options = cli._parse(words)
    if getattr(options, "recipe", None):
        rlhf.load_recipe(options.recipe, options.overrides)


def declares(script, flags):
    """Return whether the script, or a sibling module that it imports, declares all the flags."""
    source = (ROOT / script).read_text()
    beside = [(ROOT / script).with_name(f"{name}.py") for name in re.findall(r"^from (\w+) ", source, re.MULTILINE)]
    source += "".join(path.read_text() for path in beside if path.exists())
    return all(f'"{flag}"' in source for flag in flags if flag.startswith("--"))


def validate(words):
    program, *rest = words
    if program == "rlhf":
        validate_rlhf(rest)
    elif program == "deepspeed":
        module, *rest = rest[rest.index("--module") + 1 :]
        validate_rlhf(["train", *rest] if module == "rlhf.train" else rest)
    elif program == "sbatch":
        script, *rest = words[next(at for at, word in enumerate(words) if word.endswith(".sbatch")) :]
        subprocess.run(["bash", "-n", ROOT / script], check=True)
        validate_rlhf(["train", *(rest or ["cluster/32b-4node"])])
    elif program == "python":
        assert declares(rest[0], rest[1:])
    elif program == "make":
        assert f"\n{rest[0]}:" in (ROOT / "Makefile").read_text()
    elif program == "pytest":
        markers = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]["markers"]
        known = {"-m", *(marker.partition(":")[0] for marker in markers)}
        assert all(word in known or (ROOT / word).exists() for word in rest)
    elif program == "pip":
        with mock.patch("setuptools.setup") as setup:
            runpy.run_path(str(ROOT / "setup.py"))
        assert {*re.findall(r"^\.\[(.*?)\]", rest[-1])} <= setup.call_args.kwargs["extras_require"].keys()
        assert "-r" not in rest or (ROOT / rest[-1]).exists()
    elif words[:2] == ["docker", "compose"]:
        services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
        known = {"compose", "docker/compose.yaml", "brevity.yaml", "rlhf", "up", "down", "run", "logs", *services}
        assert all(word in known or word.startswith("-") or "=" in word for word in rest)
        if "run" in rest:
            rlhf.load_recipe("compose", [word for word in rest if "=" in word])
    else:
        assert program in ("vllm", "docker", "hf", "export", ".")  # other projects' programs, and the shell's own


@pytest.mark.parametrize("line", [*lines_of("elsewhere"), *lines_of("cannot run"), *lines_of("script")])
def test_a_line_that_does_not_run_as_written_is_valid(line, desk):
    subprocess.run(["bash", "-nc", line], check=True)
    line = re.sub(r"^for seed in .*; do (.*); done$", r"\1", line).replace("$seed", "1")
    validate(split(line.replace("$(which vllm)", "vllm"))[1])


@pytest.mark.parametrize("line", [line for line in lines_of("mention") if line.startswith("rlhf ")])
def test_a_mentioned_subcommand_has_the_mentioned_flags(line, capsys):
    with pytest.raises(SystemExit) as stop:
        cli._parse([line.split()[1], "--help"])
    assert stop.value.code == 0
    assert {*re.findall(r"--[\w-]+", line)} <= {*re.findall(r"--[\w-]+", capsys.readouterr().out)}


def test_every_python_example_is_called():
    for text in (text for page in PAGES for text in blocks(page, "python")):
        is_program = re.search(r"^(?!def |class |import |from |#|@|[A-Z_]+ = )\S", text, re.MULTILINE)
        assert is_program or file_name(text) in CALLED_BY_A_RECIPE + CALLED_BY_A_COMMAND, text


@pytest.mark.integration
@pytest.mark.xdist_group("manual")
@pytest.mark.parametrize("name", CALLED_BY_A_RECIPE)
def test_a_shown_file_trains(name, desk):
    snippet = [text for page in PAGES for text in blocks(page, "yaml") if f"{name}:" in text][-1]
    settings = {"rewards": [{"function": "my_rewards.py:brevity"}]} | yaml.safe_load(snippet)
    rows = write_rows(desk / "rows.jsonl", [{"prompt": "w5 w6", "answer": "7", "target": 7}])
    settings |= {"model": {"name": MODEL}, "data": {"train": rows}}
    sizes = ["train.steps=1", "rollout.prompts_per_step=1", "rollout.samples_per_prompt=2", "rollout.max_new_tokens=16"]
    [row] = read_rows(rlhf.train(rlhf.load_recipe(settings, sizes)) / "metrics.jsonl")
    assert "reward/mean" in row and not row.get("num_unscored")
