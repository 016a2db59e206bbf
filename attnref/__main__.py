from attnref.cli import app

app(prog_name="attnref")
