from reward_server.cli import main

main()
