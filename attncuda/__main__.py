from attncuda.cli import app

app(prog_name="attncuda")
