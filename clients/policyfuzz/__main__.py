from policyfuzz.cli import main

main(prog_name="policyfuzz")
