# Installs a Python module together with private copies of the libraries that it needs.
# bundle_libraries.py says how and why they are made private.

cmake_path(GET Python_EXECUTABLE PARENT_PATH python_bin_dir)
find_program(TRAINRT_PATCHELF patchelf HINTS "${python_bin_dir}" REQUIRED)

function(install_with_private_libraries module destination)
  set(script "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/bundle_libraries.py")
  set(bundle "${PROJECT_BINARY_DIR}/bundle")
  set(manifest "${PROJECT_BINARY_DIR}/bundle.json")
  set(bundler "${CMAKE_COMMAND}" -E env
      "PATCHELF=${TRAINRT_PATCHELF}" "NM=${CMAKE_NM}" "STRIP=${CMAKE_STRIP}"
      "${Python_EXECUTABLE}" "${script}" --manifest "${manifest}")

  set(libraries "$<TARGET_FILE:trainrt::dnnl>")
  get_target_property(hwy_type hwy::hwy TYPE)
  if(hwy_type STREQUAL "SHARED_LIBRARY")
    list(APPEND libraries "$<TARGET_FILE:hwy::hwy>")
  endif()

  add_custom_command(
    OUTPUT "${manifest}"
    COMMAND ${bundler} copy "${bundle}" ${libraries} --prefer "${TRAINRT_FETCH_PREFIX}/lib"
    DEPENDS "${script}" ${libraries}
    COMMENT "Making private copies of oneDNN and its runtime libraries"
    VERBATIM)
  add_custom_target(private_libraries DEPENDS "${manifest}")

  add_dependencies(${module} private_libraries)
  set_target_properties(${module} PROPERTIES
                        LINK_DEPENDS "${manifest}"
                        INSTALL_RPATH "$ORIGIN/lib"
                        BUILD_WITH_INSTALL_RPATH ON)
  add_custom_command(TARGET ${module} POST_BUILD
                     COMMAND ${bundler} relink "$<TARGET_FILE:${module}>" VERBATIM)

  install(TARGETS ${module} LIBRARY DESTINATION "${destination}")
  install(DIRECTORY "${bundle}/" DESTINATION "${destination}/lib" USE_SOURCE_PERMISSIONS)
  install(DIRECTORY "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/licenses" DESTINATION "${destination}/lib")
endfunction()
