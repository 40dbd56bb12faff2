from loadgen._cli import main

main()
