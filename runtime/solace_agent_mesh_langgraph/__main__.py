from .cli import main

main(prog_name="sam-langgraph")
