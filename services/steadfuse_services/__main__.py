from steadfuse_services.cli import main

main(prog_name="steadfuse")
