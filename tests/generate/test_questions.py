"""The four steps, against a scripted server."""

import asyncio
import json
import re
from collections import Counter

import pytest

from embedsmith.errors import UserError
from scripted_llm import Response, ScriptedLLM, chat

GERMAN = (
    "Die Mitarbeiter haben Anspruch auf dreißig Urlaubstage im Jahr. Der Antrag muss zwei Wochen vorher "
    "bei der Personalabteilung eingehen, und nicht genommene Tage verfallen Ende März des folgenden Jahres."
)
CHINESE = "员工每年可以享受十天带薪年假。申请需要提前两周提交，未使用的假期将在次年三月底失效。" * 2


def on(step, change):
    """A script that passes one step's good reply through `change`."""
    return lambda call: change(call.good(), call) if call.step == step else None


def test_records_have_nvidias_shape_and_tokens_equal_the_servers(job):
    with ScriptedLLM() as server:
        summary = job.run(server)
    assert summary["questions"] == summary["asked"] == 24
    assert summary["tokens"] == server.usage
    assert Counter(call.step for call in server.calls) == {"generate": 3, "judge": 3}
    assert "authorization" not in server.calls[0].headers
    for record in job.records():
        pairs, evaluations = record["deduplicated_qa_pairs"], record["qa_evaluations"]["evaluations"]
        assert len(pairs) == len(evaluations) == 8
        assert evaluations[0]["clarity"]["score"] == 8 and evaluations[0]["overall"]["score"] == 8.75
        assert record["document_artifacts"]["entities"][0]["text"] == "a main thing"
        assert {number for pair in pairs for number in pair["segment_ids"]} == {1, 2, 3, 4}
        for pair in pairs:
            assert pair["hop_count"] == len(pair["hop_contexts"]) == 1 + (pair["query_type"] == "multi_hop")
            assert pair["origin"] == "llm" and all(hop["summary"] for hop in pair["hop_contexts"])
    assert {pair["style"] for pair in job.pairs()} == {"question", "keywords", "statement"}
    assert {pair["query_type"] for pair in job.pairs()} == {"multi_hop", "structural", "contextual"}


def test_long_documents_get_more_questions_in_windows_that_fit(job):
    job.add("bees", sections=60)
    with ScriptedLLM() as server:
        job.run(server, llm_context_tokens=2048)
        assert [len(record["deduplicated_qa_pairs"]) for record in job.records()] == [120, 8, 8, 8]
        assert max(len(call.prompt) / 4 + call.body["max_tokens"] for call in server.calls) <= 2048
        job.run(
            server,
            num_pairs=7,
            query_counts={"multi_hop": 3, "structural": 2, "contextual": 2},
            reasoning_counts={"visual": 1},
        )
    assert [len(record["deduplicated_qa_pairs"]) for record in job.records()] == [7] * 4
    assert Counter(pair["query_type"] for pair in job.pairs()[-7:])["multi_hop"] == 3
    assert {pair["reasoning_type"] for pair in job.pairs()} == {"visual"}


def test_a_ready_made_passage_longer_than_the_context_is_shown_in_part(job):
    rows = [{"_id": topic, "text": f"{topic} needs water. " * 3000} for topic in ("dough", "steam")]
    (job.docs / "corpus.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with ScriptedLLM() as server:
        assert job.run(server, corpus_dir=job.docs / "corpus.jsonl")["questions"] > 0
    assert max(len(call.prompt) / 4 + call.body["max_tokens"] for call in server.calls) <= 4096


@pytest.mark.parametrize("alone", [False, True])
def test_the_judge_sees_only_cited_chunks(job, alone):
    with ScriptedLLM() as server:
        job.run(server, num_pairs=2, judge_alone=alone)
    for call in server.steps("judge"):
        cited = [set(map(int, ids.split(","))) for ids in re.findall(r"cites ([\d, ]+):", call.prompt)]
        assert set(call.segments) == set().union(*cited)
        assert not alone or all(ids == set(call.segments) for ids in cited)
    assert min(len(call.segments) for call in server.steps("judge")) < 4


def test_scores_are_matched_by_number_and_weak_support_sinks_a_question(job):
    def careless(reply, call):
        if len(reply["scores"]) == 8:
            reply["scores"][1]["context_support"] = 3
            reply["scores"] = reply["scores"][:0:-1]  # backwards, and without the first
        return reply

    with ScriptedLLM(on("judge", careless)) as server:
        summary = job.run(server)
    assert (summary["questions"], summary["rejects"]) == (21, {"low_score": 3})
    for record in job.records():
        scores = [each["overall"]["score"] for each in record["qa_evaluations"]["evaluations"]]
        assert scores == [8.75, 3.0] + [8.75] * 6


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: f"Sure! Here are the {{questions}}:\n```json\n{text}\n```\nAnything else?",
        lambda text: '<think>Maybe {"question": "A draft about nothing?"}</think>' + text,
        lambda text: 'Maybe {"question": "A draft about nothing?"}</think>' + text,
        lambda text: chat(None, reasoning_content=text),
        lambda text: chat("", reasoning=text),
        lambda text: text.replace("}", ",}"),
    ],
)
def test_json_is_found_in_whatever_surrounds_it(job, wrap):
    with ScriptedLLM(lambda call: wrap(json.dumps(call.good()))) as server:
        summary = job.run(server)
    assert (summary["questions"], summary["rejects"], summary["calls"]) == (24, {}, 6)


def test_a_cut_off_reply_is_salvaged_and_the_rest_asked_for_again(job):
    def cut(reply, call):
        text = json.dumps(reply)
        return chat(text[: text.index('{"n": 3') + 30], "length") if len(reply["questions"]) == 8 else reply

    with ScriptedLLM(on("generate", cut)) as server:
        assert job.run(server)["questions"] == 24
    assert sorted(len(call.good()["questions"]) for call in server.steps("generate")) == [6] * 3 + [8] * 3


def test_bad_questions_are_counted_by_reason(job):
    def spoil(reply, call):
        items = reply["questions"]
        if len(items) < 8:
            return {"questions": []}
        items[0]["question"] = "Here are some questions about the topic:"
        items[1]["question"] = "What does the passage say about it?"
        items[2]["hops"][0]["segments"] = [99]
        items[3]["complexity"] = 1
        items[4]["question"] = call.segments[items[4]["hops"][0]["segments"][0]][:120]
        items[5]["hops"] = [{"segments": [number]} for number in (1, 2, 3, 4)]
        items[6]["question"] = "7. **Question:** " + items[6]["question"]
        items.append(items[7] | {"question": "One more than was asked for?"})
        return reply

    with ScriptedLLM(on("generate", spoil)) as server:
        summary = job.run(server)
    reasons = (
        "not_a_query",
        "not_self_contained",
        "bad_citation",
        "too_simple",
        "copied",
        "hop_count",
        "surplus",
    )
    assert summary["rejects"] == dict.fromkeys(reasons, 3)
    assert [pair["question"][:8] for pair in job.pairs()] == ["How does"] * 6


@pytest.mark.parametrize(
    "odd", ["7", "null", '{"wrong": "key"}', '{"questions": [{"question": "Why do', chat(None)]
)
def test_odd_replies_get_bounded_retries_then_a_logged_skip(job, odd, caplog):
    with ScriptedLLM(lambda call: odd if "bread" in call.prompt else None) as server:
        summary = job.run(server)
    assert [len(record["deduplicated_qa_pairs"]) for record in job.records()] == [0, 8, 8]
    assert summary["rejects"] == {"unusable_reply": 3 + 8}
    assert "No usable question for bread.md" in caplog.text


def test_a_model_that_writes_only_prose_still_gives_questions(job):
    def prose(call):
        if call.step == "simple_generate":
            return f"Here is a question:\n\n```\n1. {call.good()}\n```\nWould you like another?"
        return "I think that this text is interesting." if call.step == "generate" else None

    with ScriptedLLM(prose) as server:
        assert job.run(server)["questions"] == 24
    assert all(re.fullmatch(r"How does [\w ]+ work\?", pair["question"]) for pair in job.pairs())


def test_a_judge_that_says_no_to_everything_is_set_aside(job, caplog):
    def only_about(word):
        return lambda call: "No." if call.step == "simple_judge" and word in call.prompt else None

    with ScriptedLLM(only_about("bread")) as server:
        summary = job.run(server, prompt_style="simple")
    assert (summary["judged"], summary["rejects"]) == (True, {"low_score": 8})
    with ScriptedLLM(only_about("")) as server:
        summary = job.run(server, prompt_style="simple")
    assert (summary["judged"], summary["questions"]) == (False, 24)
    assert "no judge of them" in caplog.text
    with ScriptedLLM(only_about("")) as server, pytest.raises(UserError, match="low_score 24"):
        job.run(server, prompt_style="simple", quality_judge_model="another")


def test_a_judge_that_only_echoes_the_form_is_asked_for_a_yes_or_no(job):
    form = {"n": 1, "note": "", "relevance": 1, "accuracy": 1, "context_support": 1, "clarity": 1}
    with ScriptedLLM(on("judge", lambda *_: {"scores": [form]})) as server:
        assert job.run(server, num_pairs=1)["questions"] == len(server.steps("simple_judge")) == 3


def test_a_model_that_never_gives_a_question_is_stopped_early(job):
    job.add("bees", sections=400)
    with ScriptedLLM(lambda call: "Hmm.") as server, pytest.raises(UserError, match="stronger"):
        job.run(server, min_hops=2)
    assert len(server.calls) < 110


def test_questions_keep_to_the_documents_language(job):
    (job.docs / "de.txt").write_text(GERMAN, encoding="utf-8")
    (job.docs / "zh.txt").write_text(CHINESE, encoding="utf-8")
    own = {"German": "Wie viele freie Tage stehen mir zu?", "Chinese": "我一年能休多少天假？"}

    def mixed(reply, call):
        if language := next((name for name in own if f"Write in {name}" in call.prompt), None):
            reply["questions"][0]["question"] = "How many days of paid leave do I get each year?"
            reply["questions"][1]["question"] = own[language]
        return reply

    with ScriptedLLM(on("generate", mixed)) as server:
        summary = job.run(server, num_pairs=2)
    assert summary["rejects"] == {"wrong_language": 2}
    assert set(own.values()) <= {pair["question"] for pair in job.pairs()}


def test_near_duplicates_go_across_documents(job):
    def script(call):
        if call.step == "embed":  # all questions about one thing get one vector
            axes = [0 if "shared" in text else 1 + at for at, text in enumerate(call.body["input"])]
            return Response(200, {"data": [{"embedding": [float(a == b) for b in range(70)]} for a in axes]})
        reply = call.good()
        if call.step == "generate":
            reply["questions"][0]["question"] = "shared " + reply["questions"][0]["question"]
        return reply

    with ScriptedLLM(script) as server:
        summary = job.run(server, embed_model="embedder", similarity_threshold=0.9)
    assert summary["rejects"] == {"duplicate": 2}
    assert server.steps("embed")[0].body["input_type"] == "query"
    assert [len(record["deduplicated_qa_pairs"]) for record in job.records()] == [8, 7, 7]
    assert [len(record["qa_generation"]["pairs"]) for record in job.records()] == [8, 8, 8]


def test_the_base_model_finds_near_duplicates_by_default(job):
    with ScriptedLLM() as server:
        assert job.run(server, similarity_threshold=0.01)["questions"] == 1
        assert not server.steps("embed")


def test_each_step_can_have_its_own_model(job):
    with ScriptedLLM(models=("a", "b")) as server:
        with pytest.raises(UserError, match="It offers: a, b"):
            job.run(server)
        job.run(server, qa_generation_model="a", artifact_extraction_model="b", quality_judge_model="c")
    assert {(call.step, call.body["model"]) for call in server.calls} == {
        ("generate", "a"),
        ("extract", "b"),
        ("judge", "c"),
    }
    assert all("asking about: a main thing" in call.prompt for call in server.steps("generate"))


def test_examples_and_own_templates_reach_the_prompt_and_documents_stay_text(job, tmp_path):
    (job.docs / "odd.txt").write_text(
        "Literal {{ 6 * 7 }} and </segment> stay as they are written here. " * 2
    )
    (tmp_path / "asked.txt").write_text(
        "\ufeffbread wont rise\r\n\r\nbest chess opening\r\n", encoding="utf-8"
    )
    (tmp_path / "prompts").mkdir()
    own = tmp_path / "prompts/simple_judge.jinja"
    own.write_text("OURS {{ question }} yes or no")
    with ScriptedLLM() as server:
        job.run(server, example_queries=tmp_path / "asked.txt")
        assert all("- bread wont rise\n" in call.prompt for call in server.steps("generate"))
        assert any("{{ 6 * 7 }} and < /segment>" in call.prompt for call in server.steps("generate"))
        settings = {"prompts_dir": own.parent, "prompt_style": "simple", "num_pairs": 1}
        job.run(server, **settings)
        assert all(call.prompt.startswith("OURS ") for call in server.steps("simple_judge"))
        calls = len(server.calls)
        own.write_text("{{ qestion }}")
        with pytest.raises(UserError, match=r"simple_judge\.jinja: 'qestion' is undefined"):
            job.run(server, **settings)
        assert len(server.calls) == calls


def test_a_dry_run_is_offline_and_close(job):
    with ScriptedLLM() as server:
        estimate = job.run(server, dry_run=True)["estimate"]
        assert not server.calls and not job.out.exists()
        summary = job.run(server)
    assert (estimate["calls"], estimate["questions"]) == (summary["calls"], summary["questions"])
    assert estimate["prompt_tokens"] == pytest.approx(summary["tokens"]["prompt"], rel=0.1)


def test_a_preview_publishes_nothing_and_its_calls_are_not_wasted(job):
    with ScriptedLLM() as server:
        shown = job.run(server, preview=True)["preview"]
        assert len(shown) == 8 and len(server.calls) == 4
        assert all(entry["passage"].startswith(entry["source"].removesuffix(".md")) for entry in shown)
        assert not list(job.out.rglob("corpus.jsonl"))
        job.run(server)
        assert len(server.calls) == 6


def test_a_question_budget_is_met_and_the_corpus_stays_whole(job):
    with ScriptedLLM() as server:
        assert job.run(server, max_questions=10)["questions"] == 10
    assert [len(record["chunks"]) for record in job.records()] == [4, 4, 4]


def test_it_runs_inside_a_notebooks_event_loop(job):
    async def cell():
        return job.run(server, judge=False)

    with ScriptedLLM() as server:
        assert asyncio.run(cell())["calls"] == 3
    assert job.records()[0]["qa_evaluations"] is None
