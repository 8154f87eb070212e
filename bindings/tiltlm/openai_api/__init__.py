"""OpenAI's request and response protocol, which the server and batch files share."""
