from picker.cli.program import main

main()
