version: v2
modules:
  - path: protos
breaking:
  use:
    - FILE
lint:
  use:
    - STANDARD
    - COMMENT_ENUM_VALUE
    - COMMENT_RPC
    - COMMENT_SERVICE
  except:
    # The folder is the Python package of the generated code; `policyfuzz` is the client's.
    - PACKAGE_DIRECTORY_MATCH
