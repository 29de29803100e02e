"""A whole run with an LLM of one's own."""

import socket
from urllib.parse import urlsplit

import embedsmith
import tiny
from scripted_llm import ScriptedLLM


def test_a_run_needs_no_key_and_reaches_only_the_named_endpoint(tmp_path, tiny_embedder, monkeypatch):
    for name in ("NVIDIA_API_KEY", "NVIDIA_API_BASE_URL", "OPENAI_API_KEY", "HF_TOKEN", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    reached = set()

    def only_the_endpoint(real, place_of):
        def call(*arguments, **options):
            host, port = place_of(arguments)[:2]
            reached.add(place := (host.decode() if isinstance(host, bytes) else host, port))
            assert place == endpoint
            return real(*arguments, **options)

        return call

    with ScriptedLLM() as server:
        endpoint = urlsplit(server.url).hostname, urlsplit(server.url).port
        monkeypatch.setattr(socket, "getaddrinfo", only_the_endpoint(socket.getaddrinfo, lambda given: given))
        monkeypatch.setattr(
            socket.socket, "connect", only_the_endpoint(socket.socket.connect, lambda given: given[1])
        )
        results = embedsmith.run(
            tiny.write_documents(tmp_path / "docs", 12),
            tmp_path / "out",
            base_model=tiny_embedder,
            nvidia_api_base_url=server.url,
            similarity_threshold=1,
            max_steps=1,
            check_tokens=500,
        )
    assert results["sdg"]["origin"] == "llm" and (tmp_path / "out/onnx/model.onnx").is_file()
    assert reached == {endpoint}
    assert not any("authorization" in call.headers for call in server.calls)
