# A chat model and an encoder behind one address. Clients choose by `model`.
model_list:
  - model_name: chat
    litellm_params:
      model: hosted_vllm/chat
      api_base: http://127.0.0.1:8081/v1
  - model_name: embed
    litellm_params:
      model: hosted_vllm/embed
      api_base: http://127.0.0.1:8082/v1

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
