"""The names that batch files import."""

from tiltlm.openai_api.errors import error_body, http_status
from tiltlm.openai_api.replies import ReplyBuilder as ResponseBuilder

__all__ = ["ResponseBuilder", "error_body", "http_status"]
