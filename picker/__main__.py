from picker.cli._main import main

main()
