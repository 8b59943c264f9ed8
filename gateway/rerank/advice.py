"""What a length error tells a caller to do. The command line rewords these as its flags."""

CUT_QUERY = "Set `query_max_length` to cut the query"
CUT_DOCUMENT = "Set `truncate` or `max_tokens_per_doc` to cut it"
SEND_LESS = "Send fewer documents, or set `truncate` or `max_tokens_per_doc`"
RAISE_TOTAL = "Raise `truncate_prompt_tokens`, or set `query_max_length` to cut the query"


def advised(cause: str, advice: str, query_name: str) -> str:
    """A decision goes by another name, and its request has none of these fields."""
    return f"{cause}. {advice}" if query_name == "query" else cause
