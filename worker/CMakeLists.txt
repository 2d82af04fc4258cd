add_subdirectory(checkpoint)
add_subdirectory(model)
add_subdirectory(scheduler)
add_subdirectory(engine)
