"""What a language model of transformers takes, however its architecture spells it."""

import inspect
from typing import Any

import torch

from fxlathe.compression.inputs import Batch, evaluating

_STATE_NAMES = {"use_cache", "cache", "past_key_values", "cache_params", "state"}
_CONTEXT_NAMES = ("max_position_embeddings", "max_target_positions", "max_seq_len")
_DECODER_INPUTS = {"decoder_input_ids", "decoder_inputs_embeds", "labels"}
_ANSWER_TOKENS = 128


def is_causal(model: Any) -> bool:
    """Whether a model, or a class of them, continues text."""
    config = getattr(model, "config", None)
    return (
        hasattr(model, "generate")
        and getattr(model, "main_input_name", None) == "input_ids"
        and not getattr(config, "is_encoder_decoder", False)
        and bool(_STATE_NAMES & inspect.signature(model.forward).parameters.keys())
    )


def context_of(model: Any) -> int | None:
    """The number of positions that it was made for."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


def first_token() -> Batch:
    """An input that any causal language model takes."""
    return Batch((torch.zeros(1, 1, dtype=torch.int64),), {})


def with_answer(model: Any, batch: Batch) -> Batch:
    """An encoder-decoder's inputs, with its own answer for the decoder unless they have one."""
    decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    given = _DECODER_INPUTS & batch.kwargs.keys() or len(batch.args) > 1
    if given or not decodes or not hasattr(model, "generate"):
        return batch
    copy, count = batch.copy(), min(_ANSWER_TOKENS, (context_of(model) or 1 << 30) // 2)
    # Only as a dict does Whisper's answer keep the tokens that it starts from.
    settings = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True}
    with evaluating(model), torch.no_grad():
        try:
            answer = model.generate(*copy.args, **copy.kwargs, max_new_tokens=count, **settings)
        except Exception as error:
            error.add_note("fxlathe called generate, since the batch has no decoder_input_ids.")
            raise
    ids, stops = answer["sequences"][:, :-1], model.generation_config.eos_token_id
    ended = torch.isin(ids, torch.tensor([] if stops is None else stops, device=ids.device))
    ended[:, 0] = False  # BART starts from its end token.
    padding = {"decoder_attention_mask": (ended.cumsum(1) == 0).long()} if ended.any() else {}
    return Batch(batch.args, batch.kwargs | {"decoder_input_ids": ids} | padding)
