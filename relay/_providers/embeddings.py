"""Embedding responses of all providers, from which only the token counts are decoded."""

from relay._atof.constants import Json
from relay._providers.messages import Usage
from relay._providers.parts import sum_counts
from relay._providers.usage import read_usage
from relay._util.dicts import ensure_dict, list_dicts

_VECTOR_KEYS = ("data", "embeddings", "embedding", "predictions", "embeddingsByType")


def summarize_embeddings(response: Json, *, keep_vectors: bool = False) -> Json:
    """Return the response to record, with a count instead of its vectors unless `keep_vectors`.

    Vectors would dominate a log's size and are not human-readable. Only a replay needs them.
    """
    recorded = dict(response)
    if "usage" not in response and (token_count := _read_prompt_tokens(response)) is not None:
        recorded["usage"] = {"prompt_tokens": token_count}
    for key in () if keep_vectors else _VECTOR_KEYS:
        if vectors := recorded.get(key):
            vector_count = len(vectors) if type(vectors) is list and key != "embedding" else 1
            recorded[key] = f"<{vector_count} embeddings>"
    return recorded


def has_omitted_vectors(response: object) -> bool:
    """Whether `response` was recorded without its vectors."""
    return any(str(ensure_dict(response).get(key)).endswith(" embeddings>") for key in _VECTOR_KEYS)


def read_embedding_usage(response: object) -> Usage | None:
    usage = ensure_dict(ensure_dict(response).get("usage"))
    counts = {"prompt_tokens": usage.get("total_tokens"), "completion_tokens": 0}
    return read_usage(counts | usage) if usage else None


def _read_prompt_tokens(response: Json) -> int | None:
    """Read the input token count from an Ollama, Bedrock, Gemini or Vertex AI response."""
    predictions = list_dicts(response.get("predictions"))
    embeddings = (ensure_dict(prediction.get("embeddings")) for prediction in predictions)
    token_counts = (ensure_dict(item.get("statistics")).get("token_count") for item in embeddings)
    return sum_counts(
        response.get("prompt_eval_count"),
        response.get("inputTextTokenCount"),
        ensure_dict(response.get("usageMetadata")).get("promptTokenCount"),
        *token_counts,
    )
