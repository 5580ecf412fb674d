"""Each task for texts answers as the Transformers pipeline or sentence-transformers does."""

import json

import numpy as np
import pytest
import torch
from transformers import pipeline

from recipemgr import UserError
from recipemgr.adapters.transformers import save_pretrained
from recipemgr.tasks.text.entities import entities_in
from recipemgr.tasks.text.entity_score import expected_changes
from recipemgr.tasks.text.tokens import groups
from tests.tasks.tiny import ODD_TEXTS, assert_alike, bert, dense, lines, opened, sentences
from tests.toys import one_shot

st = pytest.importorskip("sentence_transformers")
modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")

TEXTS = [*sentences(12), *ODD_TEXTS]
PAIRS = list(zip(TEXTS[:12], TEXTS[-12:], strict=True))
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


@pytest.fixture
def texts(tmp_path):
    return lines(tmp_path / "texts.txt", sentences(20))


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_text_classification(tmp_path, texts, problem):
    labels = ["stars"] if problem == "regression" else ["bad", "fair", "good"]
    folder = bert(tmp_path / "m", "ForSequenceClassification", labels, problem_type=problem)
    ours, theirs = dense(folder, texts, tmp_path), pipeline("text-classification", str(folder))
    assert_alike(ours(TEXTS), theirs(TEXTS, truncation=True))
    assert_alike(ours(TEXTS[0]), theirs(TEXTS[0]))
    assert_alike(ours(TEXTS, top_k=2)[3], theirs(TEXTS[3], top_k=2))
    assert_alike(ours(TEXTS[:2], top_k=None)[1], theirs(TEXTS[:2], top_k=None)[1])
    pairs = [{"text": first, "text_pair": second} for first, second in PAIRS[:5]]
    assert_alike(ours(PAIRS[:5]), theirs(pairs, truncation=True))
    assert ours(pairs) == ours(PAIRS[:5]) and ours([]) == []


def test_token_classification(tmp_path, texts):
    folder = bert(tmp_path / "m", "ForTokenClassification", TAGS)
    ours = dense(folder, texts, tmp_path)
    theirs = pipeline("token-classification", str(folder), aggregation_strategy="simple")
    assert sum(map(len, ours(TEXTS))) > 20
    for text, found in zip(TEXTS, ours(TEXTS), strict=True):
        assert_alike(found, theirs(text))
    assert_alike(ours(TEXTS[0]), theirs(TEXTS[0]))


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_reranking(tmp_path, activation):
    folder = bert(tmp_path / "m", "ForSequenceClassification", ["score"])
    theirs = st.CrossEncoder(str(folder), activation_fn=activation)
    if activation:
        theirs.save(str(folder := tmp_path / "saved"))
    ours = dense(folder, lines(tmp_path / "pairs.txt", map("\t".join, PAIRS[:5])), tmp_path)
    np.testing.assert_allclose(ours(PAIRS), theirs.predict(PAIRS), atol=1e-4)
    assert ours(PAIRS[0]) == pytest.approx(theirs.predict(PAIRS[0]), abs=1e-4)
    assert ours([]).shape == (0,)
    with pytest.raises(UserError, match="input 0 must be a pair"):
        ours(TEXTS)


@pytest.mark.parametrize(
    ("mode", "include_prompt"),
    [
        *((mode, True) for mode in ("cls", "max", "mean_sqrt_len_tokens", "weightedmean")),
        *(("lasttoken", True), (("mean", "cls"), True), ("mean", False), ("lasttoken", False)),
    ],
)
def test_embeddings_follow_the_files(tmp_path, texts, mode, include_prompt):
    encoder = modules.Transformer(str(bert(tmp_path / "bert")), max_seq_length=16)
    pooling = modules.Pooling(32, mode, include_prompt)
    head = [modules.Dense(pooling.pooling_output_dimension, 12), modules.LayerNorm(12)]
    theirs = st.SentenceTransformer(
        modules=[encoder, pooling, *head, modules.Normalize()],
        prompts={"query": "query : ", "passage": "the plot . "},
        default_prompt_name="passage",
        truncate_dim=10,
    )
    theirs.save(str(tmp_path / "m"), create_model_card=False)
    ours = dense(tmp_path / "m", texts, tmp_path)
    for options in ({}, {"prompt_name": "query"}, {"prompt": "a ", "normalize_embeddings": True}):
        wanted = theirs.encode(TEXTS, **options)
        np.testing.assert_allclose(ours.encode(TEXTS, **options), wanted, atol=1e-4)
    assert (ours("a").shape, ours([]).shape, ours(iter(["a"])).shape) == ((10,), (0, 10), (1, 10))


def test_a_bare_encoder_takes_the_mean_and_bad_inputs_are_named(tmp_path, texts):
    ours = dense(bert(tmp_path / "m"), texts, tmp_path)
    wanted = st.SentenceTransformer(str(tmp_path / "m")).encode(TEXTS)
    np.testing.assert_allclose(ours(TEXTS, batch_size=3), wanted, atol=1e-4)
    for inputs, cause in [(["a", None], "input 1 must be a text"), (["\ud800"], "Unicode")]:
        with pytest.raises(UserError, match=cause):
            ours(inputs)
    with pytest.raises(UserError, match="prompt_name"):
        ours("a", prompt_name="query")


def test_groups_hold_each_text_once_and_pad_little():
    lengths = np.random.default_rng(0).integers(3, 200, 300).tolist()
    found = list(groups(lengths, 32, pads_for_free=False))
    assert sorted(place for group in found for place in group) == list(range(300))
    assert sum(len(group) * lengths[group[-1]] for group in found) < 1.04 * sum(lengths)
    assert len(list(groups(lengths[:16], 32, pads_for_free=True))) == 1


def f1(job, model):
    with torch.no_grad():
        name, points, _ = job.options["score"]
        each = [points(b, job.model(**b[0]), model(**b[0])) for b in job.batches]
    return name, float(torch.cat(each).mean())


def test_the_score_of_entities_is_f1(tmp_path, texts):
    folder = bert(tmp_path / "m", "ForTokenClassification", TAGS)
    _, job = opened(folder, texts)
    assert f1(job, job.model) == ("expected F1 against the dense model", 100)

    # Each of these words is one token. The true tags are the model's, but in the first text.
    tagger = pipeline("token-classification", str(folder), ignore_labels=[])
    rows = [{"tokens": s.split(), "ner_tags": [t["entity"] for t in tagger(s)]} for s in TEXTS[:12]]
    rows[0]["ner_tags"] = ["O"] * len(rows[0]["tokens"])
    counts = [len(found) for found in dense(folder, texts, tmp_path)(TEXTS[:12])]
    _, job = opened(folder, lines(tmp_path / "tagged.jsonl", map(json.dumps, rows)))
    wanted = 100 * 2 * sum(counts[1:]) / (sum(counts) + sum(counts[1:]))
    assert f1(job, job.model) == ("F1", pytest.approx(wanted)) and wanted < 99


@pytest.mark.parametrize("noise", [0.05, 0.3])
def test_the_expected_f1_has_the_mean_of_the_counted_one(noise):
    def entities(tags):
        return set(entities_in([TAGS[tag] for tag in tags]))

    theirs = 6 * torch.randn(1500, 12, 5)
    both = list(zip(theirs, theirs + noise * torch.randn_like(theirs), strict=True))
    found = [[entities(logits.argmax(1).tolist()) for logits in pair] for pair in both]
    counted = np.array([len(one ^ other) for one, other in found])
    expected = np.array([expected_changes(entities, *pair) for pair in both])
    assert expected.mean() == pytest.approx(counted.mean(), rel=0.25)
    assert expected.std() < 0.7 * counted.std()


def test_labels_go_with_their_texts_and_rows_without_one_are_left_out(tmp_path):
    folder = bert(tmp_path / "m", "ForSequenceClassification", ["short", "long"])
    rows = [f"{'a ' * count};{'long' if count > 5 else 'short'}" for count in range(1, 12)]
    _, job = opened(folder, lines(tmp_path / "a.csv", ["text;label", *rows, "the;", ";3"]))
    ((inputs, labels),) = job.batches
    assert len(labels) == 11 and labels.equal((inputs["attention_mask"].sum(1) > 7).long())


def test_a_folder_that_has_lost_heads_is_opened_as_it_was_saved(tmp_path, texts):
    folder = bert(tmp_path / "m", "ForSequenceClassification", ["bad", "good"])
    _, job = opened(folder, texts)
    one_shot(
        "- !HeadPruningModifier {sparsity: 0.5}", job.model, calibration_dataloader=job.batches
    )
    save_pretrained(job.model, folder)
    inputs = job.batches[0][0]
    torch.testing.assert_close(opened(folder, texts)[1].model(**inputs)[0], job.model(**inputs)[0])


def test_a_reranker_is_scored_within_each_query(tmp_path):
    folder = bert(tmp_path / "m", "ForSequenceClassification", ["score"])
    passages = list(dict.fromkeys(sentences(40)))
    rows = [
        f"{' '.join(text.split()[:3])} {'a ' * n}\t{text}" for n, text in enumerate(passages[:6])
    ]
    rows += [f"paris\t{text}" for text in passages[6:]]
    _, job = opened(folder, lines(tmp_path / "pairs.txt", rows))
    assert len(job.batches) == 6 + 3  # 34 passages make three lists
    for inputs, labels in job.batches:
        assert labels is None and inputs["input_ids"].unique(dim=0).shape[0] == 16
        assert inputs["input_ids"][:, :2].unique(dim=0).shape[0] == 1

    name, points, _ = job.options["score"]
    theirs = {"logits": torch.arange(4.0)[:, None]}
    swapped = {"logits": torch.tensor([[10.0], [11], [13], [12]])}
    assert (name, points(None, theirs, swapped).mean()) == ("rank correlation", 80)

    table = ["query,passage,label", "a,the plot,TRUE", "a,the film,0", "anna,paris,2"]
    _, job = opened(folder, lines(tmp_path / "pairs.csv", table))
    assert sorted(sorted(labels.tolist()) for _, labels in job.batches) == [[0, 0, 1], [0, 0, 2]]
    name, points, _ = job.options["score"]
    found = points((None, torch.tensor([0.0, 0, 0, 1])), theirs, swapped).mean()
    assert (name, found) == ("nDCG", pytest.approx(100 / np.log2(3)))
