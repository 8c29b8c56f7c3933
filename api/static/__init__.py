"""The web pages: plain HTML, CSS and JavaScript modules, which use only the public API."""
