from mlx_kiln.cli import main

main()
