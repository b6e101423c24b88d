from streamconv.cli import main

main()
