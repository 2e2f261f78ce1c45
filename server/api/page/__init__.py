"""The server's side of the page, whose own files are in `server/page/`."""
