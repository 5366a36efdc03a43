from reprefix.cli import main

main(prog_name="reprefix")
