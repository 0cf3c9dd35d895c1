"""The HTTP gateway. It only translates requests and replies: the engine has every feature."""
