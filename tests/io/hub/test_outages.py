"""A hub that is unavailable, limits its rate, expires its addresses or refuses access, as a loopback server."""

import pickle
import shutil
import socket
import threading

import huggingface_hub
import pytest

import quantkit
from quantkit.io.remote.repository import open_repository
from tests.io.hub.test_stream import SECOND, without_provenance
from tests.support import gguf_models, tiny
from tests.support.adapters import make_adapter
from tests.support.hub_server import OUTSIDER, REPO, RESET_SECONDS, SIGNATURE

FIRST = "model-00001-of-00002.safetensors"
TOKEN = "hf_private"


def take_down(hub, fault="busy"):
    hub.fault = hub.resolve_fault = lambda name: fault


def cache_notices(texts):
    return [text for text in texts if text.startswith("The hub is unavailable")]


@pytest.mark.slow
@pytest.mark.parametrize("outage", ["busy", "hang-up", "rate-limit", "refused", "timeout"])
def test_a_cached_model_converts_without_the_hub_and_says_so(hub, llama, convert, monkeypatch, outage):
    commit = hub.publish(llama)
    expected, online = convert(REPO, "bf16")
    assert not cache_notices(online.warnings)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if outage == "timeout":
            silent.listen()
            monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
        if outage in ("refused", "timeout"):
            monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        take_down(hub, outage)
        folder, report = convert(REPO, "bf16")
    assert tiny.files_of(folder) == tiny.files_of(expected)
    [notice] = cache_notices(report.warnings)
    assert f"{REPO}@{commit} was read from the cache" in notice
    assert hub.requests["the listing"] <= 1 + 2  # it does not sit through all the retries


@pytest.mark.slow
def test_each_command_says_that_it_read_the_cache(hub, llama, convert):
    hub.publish(llama)
    convert(REPO, "bf16")
    take_down(hub)
    assert cache_notices(quantkit.inspect(REPO).warnings)
    assert cache_notices(quantkit.validate(REPO).notes)
    assert cache_notices(quantkit.diff(REPO, llama).warnings)
    for flag in ("dry_run", "stream"):
        assert cache_notices(convert(REPO, "bf16", **{flag: True})[1].warnings)


@pytest.mark.slow
def test_a_cached_model_serves_as_an_adapters_base(hub, tmp_path, convert):
    hub.publish(base := gguf_models.generate("llama", tmp_path / "base"))
    model = make_adapter(base, tmp_path / "unnamed", target_modules=["q_proj"])
    model.peft_config["default"].base_model_name_or_path = REPO
    model.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)
    expected = tiny.load(convert(adapter, "bf16")[0])
    take_down(hub)
    folder, report = convert(adapter, "bf16")
    tiny.assert_same(tiny.load(folder), expected)
    assert cache_notices(report.warnings)


@pytest.mark.slow
def test_an_outage_does_not_put_a_cached_gguf_file_in_the_models_place(hub, tmp_path):
    folder = gguf_models.generate("llama", tmp_path / "in")
    quantkit.convert(folder, tmp_path / "m.gguf", "gguf:f16")
    shutil.move(tmp_path / "m.gguf", folder)
    hub.publish(folder)
    huggingface_hub.hf_hub_download(REPO, "m.gguf")
    take_down(hub)
    with pytest.raises(quantkit.CheckpointError, match=f"name it as {REPO}:m.gguf"):
        quantkit.inspect(REPO)
    assert quantkit.inspect(f"{REPO}:m.gguf").format == "gguf:f16"


@pytest.mark.slow
def test_an_outage_does_not_cost_an_adapter_its_template(hub, tmp_path, convert, monkeypatch):
    make_adapter(base := gguf_models.generate("llama", tmp_path / "base"), tmp_path / "a", target_modules=["q_proj"])
    (tmp_path / "a/chat_template.jinja").write_text("tuned")
    hub.publish(tmp_path / "a")
    for name in ("adapter_config.json", "adapter_model.safetensors"):  # as PEFT caches it
        huggingface_hub.hf_hub_download(REPO, name)
    take_down(hub)
    with pytest.raises(quantkit.CheckpointError, match="not any tokenizer or chat template"):
        convert(base, "bf16", lora=REPO)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert any("the adapter's side files are those" in each for each in convert(base, "bf16", lora=REPO)[1].warnings)


def test_an_outage_without_the_whole_model_in_the_cache_says_what_is_lacking(hub, llama, tmp_path, convert):
    hub.publish(llama)
    convert(REPO, "bf16")
    take_down(hub)
    next(tmp_path.glob(f"cache/*/snapshots/*/{SECOND}")).unlink()
    with pytest.raises(quantkit.CheckpointError, match=r"not a path here.*503.*only some of its weights"):
        quantkit.validate(REPO)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(quantkit.CheckpointError, match=r"503.*The cache lacks its revision main"):
        quantkit.validate(REPO)


def test_a_refusal_is_no_outage_and_does_not_open_the_cache(hub, llama, convert):
    hub.publish(llama)
    convert(REPO, "bf16")
    hub.token = TOKEN
    with pytest.raises(quantkit.CheckpointError, match="for a private model"):
        quantkit.inspect(REPO)


@pytest.mark.slow
def test_each_file_is_resolved_once_and_again_when_its_address_expires(hub, llama, convert):
    hub.publish(llama)
    hub.token = TOKEN
    flags = {"stream": True, "max_memory": "1MB", "token": TOKEN}
    expected, _ = convert(REPO, "bf16", **flags)
    assert set(hub.resolved.values()) == {1} and hub.requests[SECOND] > 8

    def expire_once(name):
        if name == SECOND and hub.requests[name] >= 5:
            hub.epoch = 1

    hub.on_request = expire_once
    hub.resolved.clear(), hub.requests.clear()
    assert without_provenance(convert(REPO, "bf16", **flags)[0]) == without_provenance(expected)
    assert hub.resolved[SECOND] == 2
    assert not hub.cdn_credentials


def test_a_download_sends_no_token_to_the_signed_address(hub, llama, convert):
    hub.publish(llama)
    hub.token = TOKEN
    convert(REPO, "bf16", token=TOKEN)
    assert hub.sent[FIRST] and not hub.cdn_credentials


def test_a_mirror_that_serves_the_files_itself_gets_the_token(hub, llama):
    hub.publish(llama)
    hub.token, hub.redirects = TOKEN, False
    assert quantkit.inspect(REPO, token=TOKEN) == quantkit.inspect(llama)


def test_a_pickled_repository_has_the_token_of_the_process_that_loads_it(hub, llama, monkeypatch):
    hub.publish(llama)
    pickled = pickle.dumps(open_repository(REPO, "main", TOKEN).repository)
    assert TOKEN.encode() not in pickled
    monkeypatch.setenv("HF_TOKEN", "hf_worker")
    assert pickle.loads(pickled).token == "hf_worker"


def test_retries_log_no_signature(hub, llama, caplog):
    hub.publish(llama)
    hub.fault = lambda name: "busy" if name == FIRST and hub.requests[name] == 1 else None
    quantkit.inspect(REPO)
    assert FIRST in caplog.text and SIGNATURE not in caplog.text


@pytest.mark.parametrize("refusal", ["rate-limit", "retry-after"])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, llama, monkeypatch, refusal):
    hub.publish(llama)
    pauses, waited = [], threading.Event()
    monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", lambda each: (pauses.append(each), waited.set()))
    hub.resolve_fault = lambda name: refusal if name == FIRST and not waited.is_set() else None
    assert quantkit.inspect(REPO) == quantkit.inspect(llama)
    assert pauses == [pytest.approx(RESET_SECONDS, abs=1)]

    hub.resolve_fault = lambda name: refusal
    with pytest.raises(quantkit.CheckpointError, match=r"rate limit.*logged in have a higher limit"):
        quantkit.inspect(REPO)


@pytest.mark.parametrize("dry_run", [True, False])
@pytest.mark.parametrize(
    ("source", "gated", "token", "words"),
    [
        (
            REPO,
            True,
            None,
            f"gated, and no token was found. Accept its terms at http.*/{REPO}, then .*hf auth login",
        ),
        (REPO, True, OUTSIDER, "is gated, and the account of the token from --token has no access yet. Accept"),
        (REPO, True, "hf_revoked", "does not accept the token from --token.*settings/tokens"),
        (REPO, False, "hf_revoked", "does not accept the token from --token.*settings/tokens"),
        (REPO, False, None, "nor a public model on the hub. Check the spelling; for a private model, .*hf auth login"),
        (REPO, False, OUTSIDER, "nor a model that the token from --token can see"),
        ("owner/modle", False, TOKEN, "owner/modle is neither a path here nor .*Check the spelling"),
        (f"{REPO}@v9", False, TOKEN, "has no branch, tag or commit v9. http.* shows"),
    ],
)
def test_a_refusal_names_its_cause_and_the_way_out(hub, llama, convert, source, gated, token, words, dry_run):
    hub.publish(llama)
    hub.token, hub.gated = TOKEN, gated
    with pytest.raises(quantkit.CheckpointError, match=words) as caught:
        convert(source, "bf16", token=token, dry_run=dry_run)
    assert "hf_" not in str(caught.value)


def test_a_bad_token_is_traced_to_where_it_came_from(hub, llama, tmp_path, monkeypatch):
    hub.publish(llama)
    hub.token = TOKEN
    (tmp_path / "no-token").write_text("hf_old")
    with pytest.raises(quantkit.CheckpointError, match="does not accept the token from `hf auth login`"):
        quantkit.inspect(REPO)
    monkeypatch.setenv("HF_TOKEN", "hf_older")
    with pytest.raises(quantkit.CheckpointError, match="does not accept the token from HF_TOKEN"):
        quantkit.inspect(REPO)
