"""Token classification, such as finding named entities."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from recipemgr.tasks import classes
from recipemgr.tasks.base import Answer, Job, Source
from recipemgr.tasks.pretrained import load_model
from recipemgr.tasks.text.base import BATCH_SIZE, TextTask, beside_text
from recipemgr.tasks.text.entities import entities_in


class TokenClassification(TextTask):
    """Gives each text a list of entities, as a pipeline does with the aggregation ``simple``."""

    @classmethod
    def recognizes(cls, source: Source) -> bool:
        return bool(source.files and source.files.is_text_model_for("TokenClassification"))

    @classmethod
    def open(cls, source: Source) -> Job:
        from recipemgr.tasks.text.entity_score import entity_score
        from recipemgr.tasks.text.opening import encoder_for, read_samples, text_job

        samples = read_samples(source, cls.pairs)
        model = load_model(samples.files, "AutoModelForTokenClassification")
        encoder = encoder_for(samples, model)
        names = [model.config.id2label[index] for index in range(model.config.num_labels)]
        score = entity_score(model, encoder, samples, names, source.label_column)
        options = {"output_kind": "logits", "score": score}
        return text_job(source, model, encoder, samples.texts, {"class_names": names}, options)

    def __call__(self, inputs: Any, batch_size: int = BATCH_SIZE) -> list[Any]:
        texts, is_lone = self._texts(inputs)
        outputs = zip(texts, self._outputs(texts, batch_size), strict=True)
        found = [self._entities(str(text), *output) for text, output in outputs]
        return found[0] if is_lone else found

    def answers(self, inputs: Sequence[Any], top: int) -> Iterator[Answer]:
        for text, found in zip(inputs, self(inputs), strict=True):
            shown = (
                f"{each['word']} ({each['entity_group']} {each['score']:.1%})" for each in found
            )
            yield beside_text(text, ({"entities": found}, ", ".join(shown) or "no entity"))

    def _entities(self, text: str, encoding: Any, logits: np.ndarray) -> list[dict[str, Any]]:
        places = [place for place, mark in enumerate(encoding.special_tokens_mask) if not mark]
        logits = logits[places]
        names, scores = classes.class_names(self, logits), classes.activated(logits, "softmax")
        tags = [names[index] for index in logits.argmax(1).tolist()]
        ids, offsets, best = encoding.ids, encoding.offsets, scores.max(1).tolist()
        return [
            {
                "entity_group": kind,
                "score": sum(best[start:stop]) / (stop - start),
                "word": self._word(text, [(ids[at], offsets[at]) for at in places[start:stop]]),
                "start": offsets[places[start]][0],
                "end": offsets[places[stop - 1]][1],
            }
            for kind, start, stop in entities_in(tags)
        ]

    def _word(self, text: str, tokens: Sequence[tuple[int, tuple[int, int]]]) -> str:
        tokenizer, unknown = self._encoder.tokenizer, self._encoder.settings["unknown_id"]
        pieces = [
            text[start:end] if token == unknown else tokenizer.id_to_token(token)
            for token, (start, end) in tokens
        ]
        return str(tokenizer.decoder.decode(pieces)) if tokenizer.decoder else " ".join(pieces)
