"""`harden` and `watermark`, on a tiny data set of bars."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import polypath
from polypath_plugins.training.federated import Federation
from polypath_plugins.training.messages import Codec
from polypath_specs.files import locked
from support import ROOT, dense, outputs_of, random_layers, run

KEY = "a secret that is long enough"
OWNER = "Example Organisation for Verified Networks"


def test_compression_keeps_the_largest_signs_in_few_bytes():
    random, sizes = np.random.default_rng(0), [20_000, 3, 100]
    for density in (0.001, 0.01, 0.1, 0.9):
        update = random.standard_normal(sum(sizes), np.float32)
        update[-100:] = 0
        decoded = Codec(sizes, density).decode(message := Codec(sizes, density).encode(update))
        kept = np.argsort(-abs(update[:20_000]))[: round(20_000 * density)]
        assert decoded[kept] == pytest.approx(
            np.sign(update[kept]) * abs(update[kept]).mean(), 1e-5
        )
        assert np.count_nonzero(decoded) == len(kept) + np.ceil(3 * density)
        assert len(message) - 40 < len(kept) * (np.log2(np.e / density) + 1.5) / 8


def test_residuals_lose_nothing_and_the_bytes_are_those_sent():
    steps, sent = np.random.default_rng(0).standard_normal((3, 50), np.float32), []

    class Tapped(Codec):
        def encode(self, update):
            sent.append(super().encode(update))
            return sent[-1]

    clients = [lambda weights, _, step=step: weights + step for step in steps]
    federation = Federation(np.zeros(50, np.float32), clients, Tapped([50], 0.1))
    for _ in range(20):
        federation.round()
    held = federation.server.residual + np.mean([party.residual for party in federation.parties], 0)
    assert federation.server.weights + held == pytest.approx(20 * steps.mean(0), abs=1e-3)
    assert all((party.weights == federation.server.weights).all() for party in federation.parties)
    assert federation.bytes == sum(map(len, sent)) + 2 * sum(map(len, sent[3::4]))


def test_without_the_extra_the_commands_say_how_to_install_it():
    hidden = "import sys; sys.modules['torch'] = None; from polypath.cli import main; main()"
    for arguments in ("harden --inputs x --out y", "watermark issue --owner a --carrier b --out c"):
        done = subprocess.run(
            [sys.executable, "-c", hidden, *arguments.split()], capture_output=True
        )
        assert done.returncode == 2 and b'pip install ".[train]"' in done.stderr


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    for module in ("torch", "pywt", "cryptography", "safetensors"):
        pytest.importorskip(module)
    folder, random = tmp_path_factory.mktemp("training"), np.random.default_rng(0)
    labels, images = np.arange(400) % 4, random.random((400, 8, 8)) / 2
    images[np.arange(400), 2 * labels] += 0.5
    np.savez(folder / "bars.npz", x=images, y=labels)
    Image.fromarray(random.integers(0, 2, (29, 28, 3), np.uint8) * 255).save(folder / "logo.png")
    return folder


def call(home, line, key=KEY):
    return run(*line.split(), cwd=home, env=os.environ | {"POLYPATH_KEY": key})


def rows(done):
    assert done.stdout, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def test_harden_trains_audits_and_resumes_exactly(home):
    line = "harden --inputs bars.npz --clients 2 --density 0.1,1 --rate 0.5 --json"
    audited = f"{line} --audit 8 --rounds 60 --out straight --report h.html"
    plain, whole, hot = rows(call(home, audited))
    assert min(plain["accuracy"], whole["accuracy"], hot["accuracy"]) > 0.9
    assert whole["share_of_bytes"] == 1 and 0.01 < plain["share_of_bytes"] < 0.03
    assert 0 < plain["certified_accuracy"] <= plain["attacked_accuracy"]
    assert hot["saliency"] <= hot["saliency_on_logits"]
    assert "certified accuracy from" in (home / "h.html").read_text()
    for rounds in (25, 60):
        assert rows(call(home, f"{line} --rounds {rounds} --out resumed --audit 0"))
    for model in (home / "straight").glob("*.onnx"):
        assert model.read_bytes() == (home / "resumed" / model.name).read_bytes()
    assert "other --seed" in call(home, f"{line} --rounds 60 --out resumed --seed 1").stderr
    assert len(list((home / "resumed/checkpoints").glob("*_rounds25.onnx"))) == 3


def test_harden_replaces_no_model_but_its_own_and_keeps_that(home, tmp_path):
    from polypath.machine.budget import machine_budget
    from polypath_plugins.training.distillation import Training
    from polypath_plugins.training.examples import read_examples
    from polypath_plugins.training.hardening import Hardening

    examples = read_examples(home / "bars.npz", None, (0, 1), None).split(0.2, 0)
    items, plain = [(0.1, None), (0.1, 10.0)], tmp_path / "plain_density0.1.onnx"

    def prepare(rounds, seed=0):
        return Hardening(*examples, Training(2, rounds, 0.1, seed=seed), tmp_path, 0, 0.1).prepared(
            items
        )

    def harden(rounds):
        job = prepare(rounds)
        for item in items:
            job(item, machine_budget(1))

    harden(2)
    first = plain.read_bytes()
    harden(3)
    assert (tmp_path / "checkpoints/plain_density0.1_rounds2.onnx").read_bytes() == first
    second = plain.read_bytes()
    assert second != first
    plain.write_bytes(first)  # as if the longer run had been interrupted
    harden(3)
    assert plain.read_bytes() == second
    with pytest.raises(polypath.InputError, match="other --seed"):
        prepare(3, seed=1)
    for foreign in (b"precious", dense(random_layers(0, [2, 2])).SerializeToString()):
        plain.write_bytes(foreign)
        with pytest.raises(polypath.InputError, match="would be replaced"):
            prepare(3)
    plain.write_bytes(second)
    shutil.rmtree(tmp_path / "checkpoints")
    with pytest.raises(polypath.InputError, match="would be replaced"):
        prepare(3, seed=1)


@pytest.mark.skipif(not hasattr(os, "lockf"), reason="there are no locks")
def test_harden_keeps_out_of_a_folder_that_another_run_has(home):
    with locked(home / "busy"):
        done = call(home, "harden --inputs bars.npz --out busy")
    assert (done.returncode, done.stderr) == (2, "error: busy: another run is writing here\n")


def test_the_saliency_attack_is_blinded_by_large_logits_alone(home):
    import torch

    from polypath_plugins.training.examples import read_examples
    from polypath_plugins.training.network import Network, descend
    from polypath_plugins.training.saliency import saliency_success

    examples = read_examples(home / "bars.npz", None, (0, 1), None)
    descend(
        network := Network((1, 8, 8), 4, False, 0), examples, 80, 0.01, np.random.default_rng(0)
    )
    before = [saliency_success(network, examples[:8], logits) for logits in (False, True)]
    with torch.no_grad():
        for tensor in network.last.parameters():
            tensor *= 1024
    assert min(before) > 0.5
    assert [saliency_success(network, examples[:8], logits) for logits in (False, True)] == [
        0,
        before[1],
    ]


def test_a_certificate_hides_its_owner_and_refuses_tampering(home, tmp_path):
    from polypath.data.images import read_image
    from polypath_plugins.training import certificate

    carrier, path = read_image(home / "logo.png"), tmp_path / "file"
    path.write_bytes(data := certificate.issue("Zoë & Co", carrier, KEY.encode()))
    opened = certificate.read_certificate(path, KEY.encode())
    assert opened.owner == "Zoë & Co" and b"Co" not in data[:36] and b"PNG" not in data
    assert abs(opened.image.astype(int) - carrier).max() <= 12
    changed = data[:50] + bytes([data[50] ^ 1]) + data[51:-32]
    for content, key, message in [
        (data, "another secret that is long", "key is wrong"),
        (data[:-5], KEY, "hash does not match"),
        (changed + data[-32:], KEY, "hash does not match"),
        (changed + hashlib.sha3_256(changed).digest(), KEY, "tampered"),
    ]:
        path.write_bytes(content)
        with pytest.raises(polypath.InputError, match=message):
            certificate.read_certificate(path, key.encode())
    with pytest.raises(polypath.InputError) as refusal:
        certificate.read_secret(tmp_path / KEY)
    assert KEY not in str(refusal.value)


def test_watermark_from_issue_to_the_receivers_gates(home):
    from polypath_plugins.training.passport import read_network, save_network

    data = "--inputs bars.npz --clip 0 1"
    shutil.copy(ROOT / "tests/stored/training-1/owner.cert", home / "real.cert")
    assert call(
        home, "watermark issue --owner Us --carrier logo.png --out forged.cert", KEY[::-1]
    ).stdout
    for name, key in {"real": KEY, "forged": KEY[::-1]}.items():
        base = "--base real/plain.safetensors" * (name == "forged")
        line = f"watermark embed --certificate {name}.cert {data} --out {name} --steps 60 {base}"
        _, marked = rows(call(home, f"{line} --json", key))
        assert marked["signature"] == 1 and marked["accuracy"] > 0.95
    check = (
        f"watermark check --certificate real.cert {data} --reference real/plain.safetensors --json"
    )
    models = "real/marked.safetensors forged/marked.safetensors real/plain.safetensors"
    useless = read_network(home / "real/marked.safetensors")
    useless.last.weight.data *= -1
    save_network(useless, home / "useless.safetensors")
    done = call(home, f"{check} {models} useless.safetensors --average average")
    assert [row["verdict"] for row in rows(done)] == [
        "admitted",
        *["rejected: signature"] * 2,
        "rejected: fidelity",
    ]
    assert done.returncode == 1
    # The average of one model is that model, in another form.
    proof = f"watermark fidelity real/marked.onnx average/plain.onnx {data} --limit 1"
    assert rows(call(home, f"{proof} --epsilon 0 --json"))[0]["proved"] < 0.01
    (home / "cut.safetensors").write_bytes((home / "real/marked.safetensors").read_bytes()[:-9])
    done = call(home, f"{check} cut.safetensors")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "cut short" in done.stderr
    text = call(home, f"watermark trials real --certificate real.cert {data} --steps 100").stdout
    assert re.search(r"pruning 60%.* (100|9\d)\.\d%\n", text) and re.search(
        r"honest 1 .* 3\n", text
    )
    assert len(re.findall(r"\n(free rider|a forged file  ).* 0(?=\n)", text)) == 4


def test_files_of_format_1_still_open(home, tmp_path):
    from polypath_plugins.training import storage
    from polypath_plugins.training.certificate import read_certificate
    from polypath_plugins.training.passport import Marked, read_network

    stored = shutil.copytree(ROOT / "tests/stored/training-1", tmp_path / "old")
    certificate = read_certificate(stored / "owner.cert", KEY.encode())
    network = read_network(stored / "marked.safetensors")
    assert Marked(network.shape, network.classes, certificate).load(network.flat()).match() == 1
    assert storage.load(stored / "plain_density0.01.safetensors")[0]["counts"][0] == 3
    content = (stored / "marked.safetensors").read_bytes()
    (stored / "marked.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    with pytest.raises(polypath.InputError, match="checksum"):
        read_network(stored / "marked.safetensors")


def test_files_whose_draws_tie_open_alike_whichever_way_a_cpu_sorts(home, monkeypatch):
    from polypath_plugins.training.certificate import read_certificate
    from polypath_plugins.training.passport import Marked, settled

    stored, argsort = ROOT / "tests/stored", np.argsort

    def ties_backwards(values, kind=None):
        if kind == "stable":
            return argsort(values, kind=kind)
        return len(values) - 1 - argsort(values[::-1], kind="stable")

    monkeypatch.setattr(np, "argsort", ties_backwards)
    for name in ("training-1/tied_padding.cert", "certificate-2/tied.cert"):
        opened = read_certificate(stored / name, KEY.encode())
        assert (opened.owner, opened.other_readings) == (OWNER, ())
    for sort in (ties_backwards, lambda values, kind=None: argsort(values, kind="stable")):
        monkeypatch.setattr(np, "argsort", sort)
        # Its tie lies within the name, so only a model that was marked with it can tell.
        opened = read_certificate(stored / "training-1/tied_name.cert", KEY.encode())
        assert OWNER in (opened.owner, *opened.other_readings) and opened.other_readings
        sender = Marked((4,), 2, replace(opened, owner=OWNER))
        sender.adopt(sender.flat(), 0)
        assert settled(opened, [sender], 0).owner == OWNER


def test_a_new_file_says_if_its_draws_tie(home, tmp_path, monkeypatch):
    from polypath_plugins.training import certificate

    fine = certificate.stream
    monkeypatch.setattr(certificate, "stream", lambda *arguments: fine(*arguments).round(2))
    data = certificate.issue(OWNER, np.full((64, 64, 1), 128, np.uint8), KEY.encode())
    (tmp_path / "file").write_bytes(data)
    opened = certificate.read_certificate(tmp_path / "file", KEY.encode())
    assert (data[:8], opened.owner, opened.other_readings) == (b"PPCERT\x002", OWNER, ())


@pytest.mark.skipif(os.name != "posix", reason="it is a recipe for a Unix shell")
def test_the_documented_key_is_private_and_replaces_no_other(tmp_path):
    (recipe,) = re.findall(r".*> secret\.key.*", (ROOT / "docs/training.md").read_text())
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    place = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "umask": 0o022}
    subprocess.run(["sh", "-c", recipe], check=True, **place)
    key = (file := tmp_path / "secret.key").read_text()
    assert len(key) > 32 and file.stat().st_mode & 0o077 == 0
    subprocess.run(["sh", "-c", recipe], capture_output=True, **place)
    assert file.read_text() == key


def test_the_fidelity_proof_brackets_a_dense_sweep(files):
    first, second = (
        dense([(w + shift, b) for w, b in random_layers(0, [2, 6, 2])]) for shift in (0, 0.05)
    )
    arguments = (
        files.write(first),
        files.write(second),
        "--inputs",
        files.write("0.5,0.5", "x.csv"),
    )
    (row,) = rows(run("watermark", "fidelity", *arguments, "--epsilon", 0.5, "--json"))
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, 21)] * 2), -1).reshape(-1, 2)
    largest = abs(outputs_of(first, grid) - outputs_of(second, grid)).max()
    assert row["found"] <= largest + 1e-3 and largest <= row["proved"] < 1.2 * largest
