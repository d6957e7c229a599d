from spidermesh_ros.cli.main import main

main()
