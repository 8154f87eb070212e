from tiltlm.cli import main

main()
