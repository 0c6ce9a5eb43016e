from tokenrail.cli import main

main()
